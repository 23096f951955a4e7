#pragma once

#include <cstddef>
#include <cstdint>

#include "shardwire/dtype.hpp"

namespace shardwire {

/// Casts `count` adjacent elements between floating types, rounding as PyTorch does: to nearest,
/// ties to even, by way of float32. float8_e4m3fn has no infinity, and saturates. A NaN stays one,
/// but loses its payload. Neither end need be aligned. Returns false if a finite value has
/// become infinite.
bool convert_floats(const std::byte* source, DType from, std::byte* destination, DType to,
                    std::int64_t count);

}  // namespace shardwire
