#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardwire/options.hpp"

namespace shardwire::tools {

/// Writes to standard output and flushes, since another program may be waiting for the line.
void print(std::string_view text);
/// Writes "shardwire: <message>" as a line of standard error.
void complain(std::string_view message);

/// "1 tensor", "2 tensors".
std::string counted(std::uint64_t count, std::string_view noun);
/// "850 us", "12.3 ms", "1.50 s".
std::string format_time(Seconds time);
/// `width` cells, filled in the proportion of `part` to `whole`.
std::string format_bar(std::uint64_t part, std::uint64_t whole, int width);

}  // namespace shardwire::tools
