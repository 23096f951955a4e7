#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tools/bench/cases.hpp"
#include "tools/cli/record.hpp"

// `bench --latency`: how long one post of an Endpoint's queue takes, from the call to its
// completion.
namespace shardwire::tools::latency {

struct Case {
  bool writes = false;
  std::int64_t blocks = 1;
  std::int64_t block_bytes = 0;
  bool notifies = true;
};

struct Percentiles {
  Seconds p50{};
  Seconds p99{};
};

struct Result {
  Case of;
  bool spins = false;
  std::string transport;
  std::size_t posts = 0;
  Percentiles time;
  std::optional<Percentiles> floor;
};

/// The owner is another process. Throws on a wrong byte.
std::vector<Result> measure(const bench::BenchCommand& command);

Record to_record(const Result& result);
std::string describe(const std::vector<Result>& results);

}  // namespace shardwire::tools::latency
