#pragma once

#include <string>

namespace shardwire::net {

/// The token in `saved`, without what editors and shells add: a byte order mark, the encoding that
/// it marks, and blanks at both ends. Other bytes stay, since a token need not be text.
std::string clean_token(std::string saved);

}  // namespace shardwire::net
