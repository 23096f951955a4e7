#pragma once

#include <cstdint>

#include "transport/link_model.hpp"

// How large the jobs are that need no staging slot, for the cutter and for estimates alike.
namespace shardwire::datapath {

/// The most bytes in the job that starts when a batch has `bytes_left`.
std::int64_t job_capacity(const transport::LinkModel& link, std::int64_t bytes_left);

/// Filling the last eighth would only cut runs into crumbs.
inline bool is_nearly_full(std::int64_t bytes, std::int64_t capacity) {
  return bytes > capacity - (capacity / 8);
}

/// Follows a StepCutter through a batch by sizes alone, as if a copy could be cut at any byte.
class PieceCounter {
 public:
  PieceCounter(const transport::LinkModel& link, std::int64_t batch_bytes)
      : link_(&link), left_(batch_bytes) {}

  /// The pieces that the batch's next copy is cut into.
  std::int64_t cut(std::int64_t bytes);

 private:
  const transport::LinkModel* link_;
  std::int64_t left_;
  // Of the last job:
  std::int64_t capacity_ = 0;
  std::int64_t filled_ = 0;
  std::size_t segments_ = 0;
};

}  // namespace shardwire::datapath
