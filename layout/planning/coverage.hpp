#pragma once

#include <span>
#include <string>
#include <vector>

#include "layout/selection.hpp"

namespace shardwire::layout {

/// The boxes of the tensor that none of `shards` holds. Empty if they cover it.
std::vector<Slice> find_gaps(const Shape& global_shape, std::span<const Selection* const> shards);

/// The same elements, with boxes that lie side by side joined, in row-major order.
std::vector<Slice> join_neighbours(std::vector<Slice> boxes);

/// "rows 6-7 ([6:8, 0:4])" for a gap of whole rows, else the box alone. Shortened if many.
std::string describe_gaps(const std::vector<Slice>& gaps, const Shape& global_shape);

}  // namespace shardwire::layout
