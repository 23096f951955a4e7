#include "layout/copies.hpp"

#include <algorithm>
#include <functional>
#include <span>
#include <utility>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace shardwire::layout {
namespace {

using Loop = StridedCopy::Loop;

auto offset_on(Side side) {
  return side == Side::Source ? &StridedCopy::source_offset : &StridedCopy::destination_offset;
}

auto stride_on(Side side) {
  return side == Side::Source ? &Loop::source_stride : &Loop::destination_stride;
}

/// Whether `outer` steps to just where another iteration of `inner` would, on both sides.
bool continues(const Loop& outer, const Loop& inner) {
  Loop next{.count = outer.count};
  return !__builtin_mul_overflow(inner.count, inner.source_stride, &next.source_stride) &&
         !__builtin_mul_overflow(inner.count, inner.destination_stride, &next.destination_stride) &&
         next == outer;
}

bool continues_run(const Loop& loop, std::int64_t run_length) {
  return loop.source_stride == run_length && loop.destination_stride == run_length;
}

void drop_loops_of_one(StridedCopy& copy) {
  std::erase_if(copy.loops, [](const Loop& loop) { return loop.count == 1; });
}

void walk_backwards(StridedCopy& copy, Loop& loop) {
  copy.source_offset =
      checked_add(copy.source_offset, checked_multiply(loop.count - 1, loop.source_stride));
  copy.destination_offset = checked_add(copy.destination_offset,
                                        checked_multiply(loop.count - 1, loop.destination_stride));
  loop.source_stride = checked_multiply(loop.source_stride, -1);
  loop.destination_stride = checked_multiply(loop.destination_stride, -1);
}

enum class RunOrder : std::uint8_t { Kept, Free };

/// Folds each loop into the contiguous run or an inner loop that it continues. No product can
/// overflow once `total_bytes` has passed.
void merge_loops(StridedCopy& copy, RunOrder order) {
  auto kept = copy.loops.end();
  for (std::size_t i = copy.loops.size(); i-- > 0;) {
    const Loop outer = copy.loops[i];
    std::span<Loop> inside(kept, copy.loops.end());
    if ((order == RunOrder::Free || inside.empty()) && continues_run(outer, copy.run_length)) {
      copy.run_length *= outer.count;
      continue;
    }
    if (order == RunOrder::Kept && !inside.empty()) inside = inside.first(1);
    const auto continued =
        std::ranges::find_if(inside, [&](const Loop& inner) { return continues(outer, inner); });
    if (continued != inside.end()) {
      continued->count *= outer.count;
    } else {
      *--kept = outer;
    }
  }
  copy.loops.erase(copy.loops.begin(), kept);
}

}  // namespace

std::int64_t count_runs(const StridedCopy& copy) {
  if (copy.run_length < 0) invalid("a copy has the negative run length {}", copy.run_length);
  bool empty = copy.run_length == 0;
  for (const Loop& loop : copy.loops) {
    if (loop.count < 0) invalid("a copy has the negative loop count {}", loop.count);
    empty = empty || loop.count == 0;
  }
  if (empty) return 0;
  std::int64_t runs = 1;
  for (const Loop& loop : copy.loops) runs = checked_multiply(runs, loop.count);
  return runs;
}

std::int64_t total_bytes(const StridedCopy& copy) {
  return checked_multiply(count_runs(copy), copy.run_length);
}

Extent extent(const StridedCopy& copy, Side side) {
  if (total_bytes(copy) == 0) return {};
  std::int64_t begin = copy.*offset_on(side);
  std::int64_t size = copy.run_length;
  for (const Loop& loop : copy.loops) {
    const std::int64_t reach = checked_multiply(loop.count - 1, loop.*stride_on(side));
    if (reach < 0) begin = checked_add(begin, reach);
    size = checked_add(size, reach < 0 ? checked_multiply(reach, -1) : reach);
  }
  return {begin, checked_add(begin, size)};
}

std::int64_t contiguous_length(const StridedCopy& copy, Side side) {
  std::int64_t length = copy.run_length;
  for (std::size_t i = copy.loops.size(); i-- > 0;) {
    const Loop& loop = copy.loops[i];
    if (loop.count <= 1) continue;
    if (loop.*stride_on(side) != length) break;
    length = checked_multiply(length, loop.count);
  }
  return length;
}

void check_bounds(const StridedCopy& copy, Side side, std::int64_t memory_size) {
  if (copy.loops.size() > kMaxLoops) {
    invalid("a copy may have {} loops, not {}", kMaxLoops, copy.loops.size());
  }
  // A cursor walks both sides, so neither may overflow.
  const Extent source = extent(copy, Side::Source);
  const Extent destination = extent(copy, Side::Destination);
  check_bounds(side == Side::Source ? source : destination, 0, side, memory_size);
}

void check_bounds(const Extent& extent, std::int64_t offset, Side side, std::int64_t memory_size) {
  const Extent touched{checked_add(extent.begin, offset), checked_add(extent.end, offset)};
  if (touched.begin < 0 || touched.end > memory_size) {
    invalid("a copy touches bytes [{}, {}), outside the {} bytes of its {}", touched.begin,
            touched.end, memory_size, side == Side::Source ? "source" : "destination");
  }
}

StridedCopy simplify(StridedCopy copy) {
  if (total_bytes(copy) == 0) return {copy.source_offset, copy.destination_offset};
  drop_loops_of_one(copy);
  for (Loop& loop : copy.loops) {
    if (loop.source_stride < 0 || (loop.source_stride == 0 && loop.destination_stride < 0)) {
      walk_backwards(copy, loop);
    }
  }
  std::ranges::sort(copy.loops, std::greater{}, [](const Loop& loop) {
    return std::pair(loop.source_stride, loop.destination_stride);
  });
  merge_loops(copy, RunOrder::Free);
  return copy;
}

StridedCopy reversed(StridedCopy copy) {
  std::swap(copy.source_offset, copy.destination_offset);
  for (Loop& loop : copy.loops) std::swap(loop.source_stride, loop.destination_stride);
  return copy;
}

StridedCopy copy_between(const Shape& shape, std::int64_t element_size, const Shape& source_strides,
                         const Shape& destination_strides) {
  if (source_strides.size() != shape.size() || destination_strides.size() != shape.size()) {
    invalid("the strides {} and {} do not both fit the shape {}", format_shape(source_strides),
            format_shape(destination_strides), format_shape(shape));
  }
  StridedCopy copy{.run_length = element_size};
  copy.loops.reserve(shape.size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    copy.loops.push_back({shape[dim], source_strides[dim], destination_strides[dim]});
  }
  return simplify(std::move(copy));
}

StridedCopy packed(StridedCopy copy, Side side, std::int64_t offset) {
  copy.*offset_on(side) = offset;
  if (total_bytes(copy) == 0) return {copy.source_offset, copy.destination_offset};
  drop_loops_of_one(copy);
  std::int64_t stride = copy.run_length;
  for (std::size_t i = copy.loops.size(); i-- > 0;) {
    copy.loops[i].*stride_on(side) = stride;
    stride *= copy.loops[i].count;
  }
  merge_loops(copy, RunOrder::Kept);
  return copy;
}

}  // namespace shardwire::layout
