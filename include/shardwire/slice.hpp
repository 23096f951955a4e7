#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shardwire/export.h"

namespace shardwire {

/// One number for each dim. It also holds strides, offsets and mesh coordinates.
using Shape = std::vector<std::int64_t>;

/// All of a tensor.
struct Whole {
  bool operator==(const Whole&) const = default;
};

/// A box: `shape[d]` indices from `offsets[d]` in each dim.
struct Slice {
  Shape offsets{};
  Shape shape{};

  bool operator==(const Slice&) const = default;
};

/// How one mesh dim cuts a tensor, as in PyTorch's DTensor.
struct SHARDWIRE_API Placement {
  /// PyTorch's `Replicate`, `Shard` and `_StridedShard`. `Partial` has no counterpart.
  enum class Kind : std::uint8_t { Replicate = 0, Shard = 1, StridedShard = 2 };

  Kind kind = Kind::Replicate;
  std::int64_t dim = 0;  ///< Negative counts from the end.
  std::int64_t split_factor = 1;

  /// Takes "R", "S(0)" and "SS(0,2)", and PyTorch's spellings such as "Shard(dim=0)".
  static Placement parse(std::string_view text);
  bool operator==(const Placement&) const = default;
};

/// The short form that `Placement::parse` takes, such as "S(0)".
SHARDWIRE_API std::string to_string(const Placement& placement);

/// What the rank at `coordinate` holds when `placements` spread a tensor over `mesh`.
struct MeshSlice {
  Shape mesh{};
  std::vector<Placement> placements{};
  Shape coordinate{};

  bool operator==(const MeshSlice&) const = default;
};

/// Elements [start, stop) of the tensor flattened in row-major order.
struct FlatSlice {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  bool operator==(const FlatSlice&) const = default;
};

/// A selection of the elements of a key's whole tensor. By default, all of them.
using AnySlice = std::variant<Whole, Slice, MeshSlice, FlatSlice>;

/// The shape of the tensor that holds `slice`: its runs joined in order, or 1-D for a FlatSlice.
SHARDWIRE_API Shape local_shape(const AnySlice& slice, const Shape& global_shape);

}  // namespace shardwire
