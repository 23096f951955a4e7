#include "layout/host_copy.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>

#include "layout/line_copy.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::layout {
namespace {

using Loop = StridedCopy::Loop;

/// In a shorter contiguous run, too large a part of the cache lines is only partly written.
constexpr std::int64_t kShortestStreamedRun = 2 * kCacheLineBytes;
/// Contiguous runs along a tile's edge: enough to use whole cache lines, few enough to stay in L1.
constexpr std::int64_t kTileEdge = 32;
/// Up to here, choosing a kernel and ending a stream of stores cost more than they gain.
constexpr std::int64_t kLargestPlainCopy = kKiB;
constexpr std::int64_t kLinesPrefetched = 8;

/// A run length that is known at compile time turns `memcpy` into a move; 0 stands for any.
template <std::size_t RunLength>
void copy_plane(Plane plane, const std::byte* source, std::byte* destination) {
  const std::size_t length = RunLength != 0 ? RunLength : plane.run_length;
  for (std::int64_t row = 0; row < plane.rows.count; ++row) {
    const std::byte* from = source + (row * plane.rows.source_stride);
    std::byte* to = destination + (row * plane.rows.destination_stride);
    for (std::int64_t column = 0; column < plane.columns.count; ++column) {
      std::memcpy(to + (column * plane.columns.destination_stride),
                  from + (column * plane.columns.source_stride), length);
    }
  }
}

PlaneKernel kernel_for(std::int64_t run_length, Reuse reuse) {
  if (run_length >= kCacheLineBytes) {
    const LineKernels& best = line_kernels().front();
    return reuse == Reuse::Later && run_length >= kShortestStreamedRun ? best.streaming
                                                                       : best.cached;
  }
  switch (run_length) {
    case 1:
      return copy_plane<1>;
    case 2:
      return copy_plane<2>;
    case 4:
      return copy_plane<4>;
    case 8:
      return copy_plane<8>;
    case 16:
      return copy_plane<16>;
    default:
      return copy_plane<0>;
  }
}

/// In a transpose, the innermost loop jumps between cache lines on one side. This is the loop that
/// moves within those lines, if there is one.
const Loop* find_crossing_loop(const StridedCopy& copy) {
  if (copy.run_length >= kCacheLineBytes || copy.loops.size() < 2) return nullptr;
  const Loop& inner = copy.loops.back();
  if (inner.count == 1) return nullptr;
  const auto stride = std::abs(inner.source_stride) > std::abs(inner.destination_stride)
                          ? &Loop::source_stride
                          : &Loop::destination_stride;
  if (std::abs(inner.*stride) < kCacheLineBytes) return nullptr;
  const Loop* crossing = nullptr;
  std::int64_t finest = kCacheLineBytes;
  for (const Loop& loop : copy.loops) {
    if (loop.count == 1 || std::abs(loop.*stride) >= finest) continue;
    crossing = &loop;
    finest = std::abs(loop.*stride);
  }
  return crossing;
}

class HostCopier {
 public:
  HostCopier(const StridedCopy& copy, Reuse reuse)
      : kernel_(kernel_for(copy.run_length, reuse)),
        plane_{copy.run_length},
        outer_(copy.loops),
        crossing_(find_crossing_loop(copy)) {
    plane_.columns = take_innermost();
    plane_.rows = crossing_ != nullptr ? *crossing_ : take_innermost();
    // Scattered loads cost less than scattered stores.
    if (crossing_ != nullptr &&
        std::abs(plane_.rows.destination_stride) < std::abs(plane_.columns.destination_stride)) {
      std::swap(plane_.rows, plane_.columns);
    }
  }

  void run(const std::byte* source, std::byte* destination, std::size_t level = 0) const {
    if (level == outer_.size()) {
      if (crossing_ != nullptr) {
        copy_tiles(source, destination);
      } else {
        kernel_(plane_, source, destination);
      }
      return;
    }
    const Loop loop = &outer_[level] == crossing_ ? Loop{} : outer_[level];
    for (std::int64_t index = 0; index < loop.count; ++index) {
      run(source + (index * loop.source_stride), destination + (index * loop.destination_stride),
          level + 1);
    }
  }

 private:
  Loop take_innermost() {
    if (outer_.empty()) return {};
    const Loop innermost = outer_.back();
    outer_ = outer_.first(outer_.size() - 1);
    return innermost;
  }

  void copy_tiles(const std::byte* source, std::byte* destination) const {
    const Loop& rows = plane_.rows;
    const Loop& columns = plane_.columns;
    Plane tile = plane_;
    for (std::int64_t row = 0; row < rows.count; row += kTileEdge) {
      tile.rows.count = std::min(kTileEdge, rows.count - row);
      for (std::int64_t column = 0; column < columns.count; column += kTileEdge) {
        tile.columns.count = std::min(kTileEdge, columns.count - column);
        kernel_(
            tile, source + (row * rows.source_stride) + (column * columns.source_stride),
            destination + (row * rows.destination_stride) + (column * columns.destination_stride));
      }
    }
  }

  PlaneKernel kernel_;
  Plane plane_;
  std::span<const Loop> outer_;
  const Loop* crossing_;
};

}  // namespace

void copy_on_host(const StridedCopy& copy, const std::byte* source, std::byte* destination,
                  Reuse reuse) {
  const auto is_empty = [](const Loop& loop) { return loop.count == 0; };
  if (copy.run_length == 0 || std::ranges::any_of(copy.loops, is_empty)) return;
  source += copy.source_offset;
  destination += copy.destination_offset;
  const Loop rows = copy.loops.empty() ? Loop{} : copy.loops.front();
  if (copy.loops.size() > 1 || copy.run_length < kCacheLineBytes / 2 ||
      copy.run_length > kLargestPlainCopy / rows.count) {
    HostCopier(copy, reuse).run(source, destination);
    return;
  }
  for (std::int64_t row = 0; row < rows.count; ++row) {
    std::memcpy(destination + (row * rows.destination_stride), source + (row * rows.source_stride),
                copy.run_length);
  }
}

void prefetch(const StridedCopy& copy, Side side, const std::byte* base) {
  const bool at_source = side == Side::Source;
  const Loop rows = copy.loops.empty() ? Loop{} : copy.loops.back();
  const std::int64_t stride = at_source ? rows.source_stride : rows.destination_stride;
  const std::byte* run = base + (at_source ? copy.source_offset : copy.destination_offset);
  std::int64_t lines = kLinesPrefetched;
  for (std::int64_t row = 0; row < rows.count && lines > 0; ++row) {
    for (std::int64_t at = 0; at < copy.run_length && lines > 0; at += kCacheLineBytes, --lines) {
      __builtin_prefetch(run + (row * stride) + at);
    }
  }
}

bool equal_on_host(const StridedCopy& copy, const std::byte* source, const std::byte* destination) {
  for (RunCursor run(copy); !run.done(); run.advance(run.length())) {
    if (std::memcmp(source + run.source_offset(), destination + run.destination_offset(),
                    run.length()) != 0) {
      return false;
    }
  }
  return true;
}

}  // namespace shardwire::layout
