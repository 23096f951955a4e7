#pragma once

#include <array>
#include <cstdint>

#include "core/limits.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire::layout {

/// Walks through a copy in loop order without allocating. The copy must be in bounds, and must
/// outlive the cursor.
class RunCursor {
 public:
  explicit RunCursor(const StridedCopy& copy)
      : copy_(&copy),
        source_(copy.source_offset),
        destination_(copy.destination_offset),
        done_(copy.run_length == 0) {
    for (const auto& loop : copy.loops) done_ = done_ || loop.count == 0;
  }

  [[nodiscard]] bool done() const { return done_; }
  [[nodiscard]] std::int64_t source_offset() const { return source_ + into_run_; }
  [[nodiscard]] std::int64_t destination_offset() const { return destination_ + into_run_; }
  /// What is left of the current contiguous run.
  [[nodiscard]] std::int64_t length() const { return copy_->run_length - into_run_; }

  /// Moves on by at most `length()` bytes.
  void advance(std::int64_t bytes) {
    into_run_ += bytes;
    if (into_run_ < copy_->run_length) return;
    into_run_ = 0;
    step_loops(copy_->loops.size(), 1);
  }

  /// Moves over the next piece, of 1 to `max_bytes` bytes, and returns it as a copy of its own.
  StridedCopy take(std::int64_t max_bytes);
  /// The same, for a piece whose source extent is at most `max_extent` and that lies within the
  /// innermost `depth` loops. The copy must be simplified.
  StridedCopy take_span(std::int64_t max_extent, std::size_t depth);

 private:
  /// The largest next piece whose size is at most `limit`. `step(loop, inner_size)` says how much
  /// each further iteration of a loop adds to the size.
  template <class Step>
  StridedCopy take_within(std::int64_t limit, std::size_t depth, Step step);

  /// Adds `iterations` to the last of the first `levels` loops, carrying into those outside it.
  void step_loops(std::size_t levels, std::int64_t iterations) {
    for (; levels > 0; --levels, iterations = 1) {
      const StridedCopy::Loop& loop = copy_->loops[levels - 1];
      std::int64_t& index = indices_[levels - 1];
      const bool wraps = index + iterations >= loop.count;
      if (wraps) iterations = -index;
      index += iterations;
      source_ += iterations * loop.source_stride;
      destination_ += iterations * loop.destination_stride;
      if (!wraps) return;
    }
    done_ = true;
  }

  const StridedCopy* copy_;
  std::int64_t source_;
  std::int64_t destination_;
  std::int64_t into_run_ = 0;
  bool done_;
  std::array<std::int64_t, kMaxLoops> indices_{};
};

}  // namespace shardwire::layout
