#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "layout/mesh.hpp"
#include "shardwire/dtype.hpp"
#include "shardwire/options.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire::tools {

/// Equal tensors held in one layout, of which one rank of another layout wants its part.
struct Reshard {
  Shape shape;
  DType dtype = DType::BFloat16;
  std::int64_t tensors = 1;
  layout::MeshLayout from;
  layout::MeshLayout to;
  std::int64_t rank = 0;
  Method method = Method::Auto;
  /// The dtype was named as F4 or F6, so the layouts divide values. `shape` still counts elements.
  bool cuts_values = false;
};

std::int64_t whole_bytes(const Reshard& reshard);
/// The heading of `plan` and `bench`.
std::string to_string(const Reshard& reshard);

using CopyVisitor = std::function<void(std::size_t tensor, std::size_t volume, const StridedCopy&)>;

/// The copies that the reader needs, with offsets that count from the start of each shard.
void for_each_copy(const Reshard& reshard, const CopyVisitor& visit);

}  // namespace shardwire::tools
