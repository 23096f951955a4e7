#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "layout/selection.hpp"

namespace shardwire::layout {

/// One interval for each dim.
using Box = std::span<const Interval>;

/// What one source holds, and its `Source::distance`.
struct Holding {
  const Selection* selection = nullptr;
  int distance = 0;
};

/// Gets a box, and the indices of the nearest holdings that have all of it. None means a gap.
using TileVisitor = std::function<void(Box, std::span<const std::size_t>)>;

/// Cuts `wanted` into disjoint boxes, so that no part of a box has a nearer holder than the whole.
/// A box never crosses from one interval into another, of `wanted` or of its holders, so it is a
/// strided view in each. For holdings on a grid, this takes about n log n steps for n boxes.
void tile(const Shape& global_shape, const Selection& wanted, std::span<const Holding> holdings,
          const TileVisitor& visit);

Slice to_slice(Box box);

}  // namespace shardwire::layout
