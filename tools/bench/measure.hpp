#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwire/report.hpp"
#include "tools/bench/cases.hpp"
#include "tools/synthetic/cluster.hpp"

namespace shardwire::tools::bench {

struct Ceiling {
  std::string name;
  double gb_per_s = 0;
};

struct Result {
  Case measured;
  std::int64_t readers = 1;
  Report traffic;                       ///< Of the last pull, summed over the readers.
  Seconds register_time{};              ///< Of the slowest volume.
  Seconds plan_time{};                  ///< Of the slowest reader's warm-up, the pull that plans.
  Seconds first_transfer_time{};        ///< Of the warm-up.
  std::vector<Seconds> transfer_times;  ///< From the first reader's start to the last one's end.
  std::vector<Seconds> pull_times;      ///< The same for the whole calls, leases included.
  std::vector<Ceiling> ceilings;        ///< The fastest first.
  bool fits_in_cache = false;

  [[nodiscard]] double gb_per_s(Seconds time) const;
};

Seconds median(std::vector<Seconds> times);
/// The shortest of `times` that `percent` of them do not exceed.
Seconds percentile(std::vector<Seconds> times, std::int64_t percent);

/// Times the pulls of a case from `volumes`, in turn with the baselines. Throws on a wrong byte.
Result measure(const BenchCommand& command, const Case& chosen, const ClusterFacts& volumes,
               const std::string& token);

}  // namespace shardwire::tools::bench
