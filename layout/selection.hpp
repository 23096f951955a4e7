#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "shardwire/slice.hpp"

namespace shardwire::layout {

/// Indices [start, stop).
struct Interval {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  [[nodiscard]] std::int64_t size() const { return stop - start; }
  auto operator<=>(const Interval&) const = default;
};

/// Which elements of a tensor a slice names, in a form that no longer depends on its spelling.
struct Selection {
  /// For each dim, the intervals in local order: rising, not empty, and not touching. The selection
  /// is their Cartesian product. Unused if `flat` is set.
  std::vector<std::vector<Interval>> intervals;
  std::optional<Interval> flat;

  auto operator<=>(const Selection&) const = default;
};

/// Refuses a slice that does not fit `global_shape`.
Selection select(const AnySlice& slice, const Shape& global_shape);
/// Refuses a selection that `select` could not have made. For those that come from a peer.
void validate(const Selection& selection, const Shape& global_shape);

/// The number of indices in `intervals`.
std::int64_t count_indices(std::span<const Interval> intervals);
Shape local_shape(const Selection& selection);
std::int64_t count_selected(const Selection& selection);
/// From its first element to past its last, in the flattened tensor. It must not be empty.
Interval flat_bounds(const Selection& selection, const Shape& global_shape);
/// "[0:4, 0:8]", "[0:1+6:7, 0:3]" or "flat[100:900]", shortened if there are many intervals.
std::string to_string(const Selection& selection);

}  // namespace shardwire::layout
