#include "layout/run_cursor.hpp"

#include <algorithm>

namespace shardwire::layout {

template <class Step>
StridedCopy RunCursor::take_within(std::int64_t limit, std::size_t depth, Step step) {
  StridedCopy piece{source_offset(), destination_offset(), std::min(length(), limit)};
  const auto& loops = copy_->loops;
  depth = std::min(depth, loops.size());
  if (piece.run_length < copy_->run_length || depth == 0) {
    advance(piece.run_length);
    return piece;
  }

  // Grow outwards while whole loops fit; then take as many iterations of the next as fit.
  std::size_t level = loops.size() - 1;
  std::int64_t size = piece.run_length;
  std::int64_t iterations = 0;
  for (;; --level) {
    const std::int64_t growth = step(loops[level], size);
    iterations = loops[level].count - indices_[level];
    if (growth > 0) iterations = std::min(iterations, ((limit - size) / growth) + 1);
    if (iterations < loops[level].count || level == loops.size() - depth) break;
    size += (iterations - 1) * growth;
  }

  const std::size_t outermost = iterations > 1 ? level : level + 1;
  piece.loops.assign(loops.begin() + static_cast<std::ptrdiff_t>(outermost), loops.end());
  if (iterations > 1) piece.loops.front().count = iterations;
  step_loops(level + 1, iterations);
  return piece;
}

StridedCopy RunCursor::take(std::int64_t max_bytes) {
  return take_within(max_bytes, kMaxLoops,
                     [](const StridedCopy::Loop& /*loop*/, std::int64_t inner) { return inner; });
}

StridedCopy RunCursor::take_span(std::int64_t max_extent, std::size_t depth) {
  return take_within(max_extent, depth, [](const StridedCopy::Loop& loop, std::int64_t /*inner*/) {
    return loop.source_stride;
  });
}

}  // namespace shardwire::layout
