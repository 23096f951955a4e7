#pragma once

#include <cstdint>
#include <span>

#include "shardwire/tensor.hpp"

namespace shardwire {

/// Refuses a negative size, too many dims, and a count that overflows.
std::int64_t count_elements(const Shape& shape);
std::int64_t count_bytes(const Shape& shape, DType dtype);

/// Strides of a tensor without gaps, in units of `unit`. `order` lists the dims from slowest to
/// fastest; empty means row-major.
Shape dense_strides(const Shape& shape, std::int64_t unit = 1,
                    std::span<const std::size_t> order = {});

/// The view's strides in bytes, spelled out. Refuses a view that is sparse or malformed.
Shape byte_strides(const TensorView& view);

}  // namespace shardwire
