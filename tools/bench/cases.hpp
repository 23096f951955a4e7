#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "tools/synthetic/reshard.hpp"
#include "tools/synthetic/volume.hpp"

namespace shardwire::tools::bench {

struct BenchCommand {
  Reshard reshard;  ///< A case of its own if it has a shape. Its rank and method apply to all.
  std::optional<std::int64_t> tensors;
  std::vector<std::string> cases;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> runs;
  TransportOptions transport;
  std::vector<std::string> volume_devices;  ///< Empty means the reader's, or the listener's.
  SourceMemory memory = SourceMemory::Volume;
  std::int64_t gpu = 0;
  std::optional<std::int64_t> volume_gpu;
  std::int64_t readers = 1;
  std::optional<std::int64_t> iterations;
  bool ceilings = true;
  bool updates = false;
  bool latency = false;
  std::string listen;
  std::string connect;
  std::optional<Seconds> timeout;
  bool csv = false;
  bool json = false;
};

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
