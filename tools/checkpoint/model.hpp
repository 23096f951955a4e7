#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "layout/mesh.hpp"
#include "shardwire/tensor.hpp"

namespace shardwire::tools {

struct TensorSpec {
  std::string name;
  DType dtype = DType::UInt8;
  Shape shape;

  bool operator==(const TensorSpec&) const = default;
};

using Model = std::vector<TensorSpec>;

std::int64_t total_bytes(const Model& model);
std::int64_t total_bytes(const std::vector<Part>& parts);

/// `count` equal tensors.
Model uniform_model(const Shape& shape, DType dtype, std::int64_t count);

/// What `rank` holds of each tensor, as row-major parts that have no memory yet.
std::vector<Part> shard_model(const Model& model, const layout::MeshLayout& mesh,
                              std::int64_t rank);

using Allocator = std::function<TensorView(const Shape&, DType, Device)>;

/// Gives the parts their memory, all from one allocation, which is then registered only once. By
/// default it comes from `allocate_tensor`.
void allocate_parts(std::vector<Part>& parts, const Allocator& allocate = {}, Device device = {});

}  // namespace shardwire::tools
