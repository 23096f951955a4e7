#pragma once

#include <string>
#include <vector>

#include "tools/bench/cases.hpp"
#include "tools/cli/record.hpp"

// `bench --updates`: what a training step's publish, pull and pause cost in each way of syncing.
namespace shardwire::tools::bench {

struct UpdateResult {
  std::string case_name;
  std::string update;
  Report traffic;                 ///< Of the last pull.
  std::int64_t worker_bytes = 0;  ///< In bfloat16.
  // Medians.
  Seconds publish{};      ///< Of all ranks, one after another.
  Seconds shards_copy{};  ///< A plain copy of all their shards.
  Seconds fetch{};        ///< The pull or the stage.
  Seconds pause{};        ///< The pull or the commit.
  Seconds worker_copy{};  ///< A plain copy of the worker's weights.
};

/// The volumes are in this process. Throws on a wrong byte.
std::vector<UpdateResult> measure_updates(const BenchCommand& command, const Case& chosen);

Record to_record(const UpdateResult& result);
std::string describe(const std::vector<UpdateResult>& results);

}  // namespace shardwire::tools::bench
