#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwire/tensor.hpp"

// Int32 test tensors whose elements depend on a seed and on their position in the whole tensor.
namespace shardwire::test {

inline constexpr std::int32_t kPoison = 0x5a5a5a5a;

/// Where a tensor lies. The last two are on the first GPU: a block, and virtual memory.
enum class Storage : std::uint8_t { Host, Gpu, Chunks };

/// A tensor whose contents are left open. For a GPU it loads the driver.
TensorView blank_tensor(const Shape& shape, Storage storage = Storage::Host);

/// What `rank` holds under a layout such as "2:S(0)".
MeshSlice rank_slice(const std::string& layout, std::int64_t rank, const Shape& global_shape);

/// A part in fresh memory, filled for `seed`.
Part source_part(const std::string& key, const Shape& global_shape, const AnySlice& slice = {},
                 std::uint64_t seed = 1, Storage storage = Storage::Host);
/// A part in fresh memory, filled with poison.
Part poisoned_part(const std::string& key, const Shape& global_shape, const AnySlice& slice = {},
                   Storage storage = Storage::Host);

// These follow the part's strides, on the host or on a GPU.
void fill(const Part& part, std::uint64_t seed);
bool holds(const Part& part, std::uint64_t seed);
void poison(const Part& part);
bool is_poisoned(const Part& part);

/// The view's elements in row-major order, as bytes. For any dtype.
std::vector<std::byte> bytes_of(const TensorView& view);

template <class Element>
TensorView view_of(std::vector<Element>& elements, DType dtype, const Shape& shape) {
  return {.data = elements.data(), .dtype = dtype, .shape = shape};
}

}  // namespace shardwire::test
