#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/tensor/block_fp8.hpp"

namespace shardwire::engine {

/// The inner loops of block FP8, for one instruction set. All sets give the same bits.
struct Fp8Kernels {
  std::string_view name;
  fp8::Magnitude (*measure)(const fp8::Piece& piece, DType dtype);
  /// The values are finite, and none is larger than the one that `scale` was made for.
  void (*encode)(const fp8::Piece& piece, DType dtype, float scale);
};

/// Those that this processor can run, fastest first.
std::span<const Fp8Kernels> fp8_kernels();

}  // namespace shardwire::engine
