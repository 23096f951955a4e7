#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "layout/planning/tiling.hpp"
#include "layout/selection.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire::layout {

/// A selection of a tensor and where it lies in some memory.
struct Shard {
  Selection selection;
  std::int64_t offset = 0;  ///< In bytes, of the first local element.
  Shape strides;            ///< In bytes, one for each dim of the local shape. May be 0 or less.

  bool operator==(const Shard&) const = default;
};

struct Source {
  const Shard* shard = nullptr;
  std::size_t owner = 0;  ///< A small number for the volume, by which load is spread.
  int distance = 0;       ///< Of replicas, the lowest is read.
};

struct PlannedCopy {
  std::size_t source = 0;  ///< An index into the sources.
  StridedCopy copy;        ///< Simplified, and not empty.
};

/// Turns destinations into copies. One planner serves a whole batch, so that it can spread the
/// batch over equally near replicas.
class Planner {
 public:
  /// `seed` breaks ties, so that different readers prefer different replicas.
  explicit Planner(std::uint64_t seed = 0) : seed_(seed) {}

  /// Copies that write each element of `destination` exactly once. Throws Incomplete, naming the
  /// region, if the sources do not hold all of it.
  std::vector<PlannedCopy> plan(const Shape& global_shape, std::int64_t element_size,
                                const Shard& destination, std::span<const Source> sources);

  /// Gets each box, with the index of the source that it is read from.
  using Choices = std::function<void(Box, std::size_t)>;
  /// The same for `wanted`, a part of the destination's selection. The copies will be made for so
  /// many `tensors` of one layout.
  std::vector<PlannedCopy> plan(const Shape& global_shape, std::int64_t element_size,
                                const Shard& destination, std::span<const Source> sources,
                                const Selection& wanted, const Choices& chose,
                                std::int64_t tensors = 1);

 private:
  std::uint64_t seed_;
  std::vector<std::int64_t> bytes_by_owner_;
};

}  // namespace shardwire::layout
