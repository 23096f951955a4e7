#pragma once

#include <string>

namespace shardwire::net {

/// `given`, else SHARDWIRE_TOKEN, else the user's token file, which is made on first use.
std::string resolve_token(const std::string& given);

}  // namespace shardwire::net
