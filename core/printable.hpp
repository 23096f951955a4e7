#pragma once

#include <string>
#include <string_view>

// A name from a file or a peer may hold any bytes. These spell the troublesome ones as "\xNN".
namespace shardwire {

/// Spells out what is not UTF-8 in serialized JSON, with the backslash escaped.
std::string json_as_utf8(std::string_view json);
/// Also spells out what could drive a terminal or reorder a line, but for the ASCII in `kept`.
std::string printable(std::string_view text, std::string_view kept = {});

}  // namespace shardwire
