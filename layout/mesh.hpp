#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "layout/selection.hpp"

namespace shardwire::layout {

/// The intervals that a rank holds in each dim, by DTensor's rule.
std::vector<std::vector<Interval>> mesh_intervals(const MeshSlice& slice,
                                                  const Shape& global_shape);

/// A mesh and its placements, as in "4:S(0)" or "2x2:SS(0,2),S(0)".
struct MeshLayout {
  Shape mesh;
  std::vector<Placement> placements;

  static MeshLayout parse(std::string_view text);
  [[nodiscard]] std::int64_t world_size() const;
  /// What `rank`, counted row-major over the mesh, holds of a tensor with `tensor_rank` dims. A
  /// placement that names a dim which the tensor lacks replicates it.
  [[nodiscard]] MeshSlice slice(std::int64_t rank, std::size_t tensor_rank) const;
};

std::string to_string(const MeshLayout& layout);

}  // namespace shardwire::layout
