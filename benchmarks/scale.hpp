#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tools/checkpoint/model.hpp"
#include "tools/cli/record.hpp"

// How a worker's costs grow with the number of trainers, and of parts.
namespace shardwire::tools {

/// 18,432 expert weights of bf16 in two shapes, with the names of a real mixture of experts.
Model expert_model(std::int64_t rows, std::int64_t columns);

/// Of the whole process, over all of malloc's arenas.
std::int64_t heap_bytes();

/// How far the resident memory of this process has risen, at most, since this was made.
class PeakMemory {
 public:
  PeakMemory();
  [[nodiscard]] std::int64_t bytes() const;

 private:
  std::int64_t start_;
};

/// Pulls from 4 and from 64 trainers, each a process. `memory` is "caller", "volume" or "copy".
Record measure_trainers(const std::string& transport, const std::string& memory,
                        std::int64_t columns);
/// Plans for 103 and for 1,024 trainers that are only records in a registry.
Record measure_run_size();
/// Pulls one key that is 1,000 and 10,000 rows, each a part at both ends.
Record measure_parts();

}  // namespace shardwire::tools
