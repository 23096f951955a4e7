#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/options.hpp"
#include "shardwire/tensor.hpp"

// Parsers for the values of options. Each throws InvalidArgument, saying what it expected.
namespace shardwire::tools {

/// Any text but the empty one, which is what an unset shell variable gives.
std::string parse_text(std::string_view text);
/// A file to write.
std::string parse_output(std::string_view text);
/// "a,b".
std::vector<std::string> parse_list(std::string_view text);
/// HOST:PORT. The host is not looked up.
std::string parse_address(std::string_view text);
/// "mlx5_0,mlx5_1:1:3". The devices need not exist.
std::vector<std::string> parse_devices(std::string_view text);
/// 0 or more.
std::int64_t parse_index(std::string_view text);
/// 1 to about a million.
std::int64_t parse_count(std::string_view text);
std::uint64_t parse_version(std::string_view text);
Seconds parse_seconds(std::string_view text);
/// As `to_shape` reads it.
Shape parse_shape(std::string_view text);
/// The dtype that packs the values named, such as "F4". None for any other name.
std::optional<DType> parse_packed_values(std::string_view text);

}  // namespace shardwire::tools
