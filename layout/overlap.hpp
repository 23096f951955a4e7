#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "shardwire/slice.hpp"

namespace shardwire::layout {

/// The bytes that a strided view touches.
struct Footprint {
  std::int64_t address = 0;  ///< Of the first element.
  std::int64_t element_size = 1;
  Shape shape;
  Shape strides;  ///< In bytes.

  auto operator<=>(const Footprint&) const = default;
};

// The exact answer is a subset-sum problem. Slices of ordinary tensors take a few steps; strides
// so tangled that the search would take millions are refused with LimitExceeded.

/// Whether two elements of the view share a byte. Exact.
bool overlaps_itself(const Footprint& view);

/// The indices of two views that share a byte, if there are any. Exact: views may interleave, as
/// column blocks of one matrix do.
std::optional<std::pair<std::size_t, std::size_t>> find_overlap(std::span<const Footprint> views);

}  // namespace shardwire::layout
