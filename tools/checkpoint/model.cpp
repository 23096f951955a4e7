#include "tools/checkpoint/model.hpp"

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"

namespace shardwire::tools {

std::int64_t total_bytes(const Model& model) {
  std::int64_t total = 0;
  for (const TensorSpec& tensor : model) {
    total = checked_add(total, count_bytes(tensor.shape, tensor.dtype));
  }
  return total;
}

std::int64_t total_bytes(const std::vector<Part>& parts) {
  std::int64_t total = 0;
  for (const Part& part : parts) total = checked_add(total, part.tensor.num_bytes());
  return total;
}

Model uniform_model(const Shape& shape, DType dtype, std::int64_t count) {
  Model model;
  for (std::int64_t i = 0; i < count; ++i) {
    model.push_back({fmt::format("tensor.{}", i), dtype, shape});
  }
  return model;
}

std::vector<Part> shard_model(const Model& model, const layout::MeshLayout& mesh,
                              std::int64_t rank) {
  std::vector<Part> parts;
  for (const TensorSpec& tensor : model) {
    Part& part = parts.emplace_back();
    part.key = tensor.name;
    part.slice = mesh.slice(rank, tensor.shape.size());
    part.global_shape = tensor.shape;
    part.tensor.dtype = tensor.dtype;
    part.tensor.shape = local_shape(part.slice, tensor.shape);
  }
  return parts;
}

void allocate_parts(std::vector<Part>& parts, const Allocator& allocate, Device device) {
  const auto padded_size = [](const Part& part) {
    return round_up(part.tensor.num_bytes(), kCacheLineBytes);
  };
  std::int64_t size = 0;
  for (const Part& part : parts) size = checked_add(size, padded_size(part));

  const TensorView block = allocate ? allocate({size}, DType::UInt8, device)
                                    : allocate_tensor({size}, DType::UInt8, device);
  auto* next = static_cast<std::byte*>(block.data);
  for (Part& part : parts) {
    part.tensor.data = next;
    part.tensor.owner = block.owner;
    next += padded_size(part);
  }
}

}  // namespace shardwire::tools
