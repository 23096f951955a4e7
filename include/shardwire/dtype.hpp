#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "shardwire/export.h"

namespace shardwire {

/// An element is a whole number of bytes. Shapes, strides and slices count elements, also where an
/// element packs several values. The numbers travel between processes and never change.
enum class DType : std::uint8_t {
  Bool = 0,
  UInt8 = 1,
  Int8 = 2,
  UInt16 = 3,
  Int16 = 4,
  UInt32 = 5,
  Int32 = 6,
  UInt64 = 7,
  Int64 = 8,
  Float16 = 9,
  BFloat16 = 10,
  Float32 = 11,
  Float64 = 12,
  Complex32 = 13,
  Complex64 = 14,
  Complex128 = 15,
  Float8E4M3 = 16,  ///< PyTorch's float8_e4m3fn.
  Float8E5M2 = 17,
  Float8E4M3Fnuz = 18,
  Float8E5M2Fnuz = 19,
  Float8E8M0Fnu = 20,
  Float8E5M3Fnu = 21,
  BComplex32 = 22,
  // Packed along the last dim.
  Float4E2M1FnX2 = 23,  ///< Two values in one byte: safetensors' F4.
  Float6E2M3FnX4 = 24,  ///< Four values in three bytes: safetensors' F6_E2M3.
  Float6E3M2FnX4 = 25,  ///< Four values in three bytes: safetensors' F6_E3M2.
  // PyTorch's uninterpreted bits: one byte each, and two for Bits16.
  Bits1x8 = 26,
  Bits2x4 = 27,
  Bits4x2 = 28,
  Bits8 = 29,
  Bits16 = 30,
  // One value in each byte, as in ml_dtypes and PyTorch.
  Float4E2M1Fn = 31,
  Float6E2M3Fn = 32,
  Float6E3M2Fn = 33,
  UInt1 = 34,
  UInt2 = 35,
  UInt3 = 36,
  UInt4 = 37,
  UInt5 = 38,
  UInt6 = 39,
  UInt7 = 40,
  Int1 = 41,
  Int2 = 42,
  Int3 = 43,
  Int4 = 44,
  Int5 = 45,
  Int6 = 46,
  Int7 = 47,
};

/// In bytes. An element of a packed type holds several values.
SHARDWIRE_API std::size_t element_size(DType dtype);
/// PyTorch's name, such as "bfloat16", or one of that style for a type that PyTorch lacks.
SHARDWIRE_API std::string_view to_string(DType dtype);
/// Takes "bfloat16", "torch.bfloat16", "bf16" and the like, in any case.
SHARDWIRE_API DType parse_dtype(std::string_view name);

}  // namespace shardwire
