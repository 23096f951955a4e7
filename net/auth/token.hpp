#pragma once

#include <string>

namespace shardwire::net {

/// `given`, else SHARDWIRE_TOKEN, else the user's token file, which is made on first use.
std::string resolve_token(const std::string& given);

/// For a refusal: where this process has `token` from, and how all can come to agree.
std::string advise_on_token(const std::string& token);

}  // namespace shardwire::net
