#pragma once

#include <cstdint>
#include <string>

#include "layout/mesh.hpp"
#include "shardwire/dtype.hpp"
#include "shardwire/options.hpp"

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
};

std::int64_t whole_bytes(const Reshard& reshard);
/// The heading of `plan` and `bench`.
std::string to_string(const Reshard& reshard);

}  // namespace shardwire::tools
