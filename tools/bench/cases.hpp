#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tools/commands/commands.hpp"

namespace shardwire::tools::bench {

/// One line of the results.
struct Case {
  std::string name;
  Reshard reshard;
  std::int64_t iterations = 0;
};

/// "contiguous,moe". "all" stands for every name.
std::vector<std::string> parse_cases(std::string_view text);
/// "contiguous, moe, ...".
std::string known_cases();
/// Byte counts such as "384,4K", where "4K:1M" doubles from the one up to the other.
std::vector<std::int64_t> parse_sizes(std::string_view text);

/// What the flags ask for. A case that they give no size is made larger than the caches.
std::vector<Case> choose_cases(const BenchCommand& command);

}  // namespace shardwire::tools::bench
