#pragma once

#include <cstddef>
#include <cstdint>

#include "shardwire/dtype.hpp"

namespace shardwire {

/// Casts `count` adjacent elements between floating types, rounding as PyTorch does: to nearest,
/// ties to even, by way of float32. Neither end need be aligned.
void convert_floats(const std::byte* source, DType from, std::byte* destination, DType to,
                    std::int64_t count);

}  // namespace shardwire
