#pragma once

#include <cstdint>

#include "shardwire/slice.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire::layout {

enum class Side : std::uint8_t { Source, Destination };

/// Bytes [begin, end).
struct Extent {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  bool operator==(const Extent&) const = default;
};

// These refuse a size that overflows.
std::int64_t count_runs(const StridedCopy& copy);
std::int64_t total_bytes(const StridedCopy& copy);
/// From the lowest byte touched to past the highest. Empty for a copy of no bytes.
Extent extent(const StridedCopy& copy, Side side);

/// The length of the contiguous runs on one side. More than `run_length` if they adjoin there.
std::int64_t contiguous_length(const StridedCopy& copy, Side side);

/// Refuses a copy with a negative count, too many loops, an overflow, or bytes outside
/// [0, memory_size) on `side`. Any copy from a peer or a user passes here first.
void check_bounds(const StridedCopy& copy, Side side, std::int64_t memory_size);
/// The same for a copy that is known to be sound, given its extent and a further offset.
void check_bounds(const Extent& extent, std::int64_t offset, Side side, std::int64_t memory_size);

/// The same bytes to the same places in the fewest loops, ordered by falling source stride, none
/// of which is negative. A copy of no bytes gets run length 0 and no loops.
StridedCopy simplify(StridedCopy copy);

/// The same contiguous runs in the same order, from the destination to the source.
StridedCopy reversed(StridedCopy copy);

/// The simplified copy between two views of one shape, with byte strides. Its offsets count from
/// the first element of each view, so they are 0 unless a source stride is negative, or is 0
/// against a negative destination stride.
StridedCopy copy_between(const Shape& shape, std::int64_t element_size, const Shape& source_strides,
                         const Shape& destination_strides);

/// The same contiguous runs in the same order, but lying back to back from `offset` on `side`.
/// Loops that this makes contiguous on both sides are merged.
StridedCopy packed(StridedCopy copy, Side side, std::int64_t offset);

}  // namespace shardwire::layout
