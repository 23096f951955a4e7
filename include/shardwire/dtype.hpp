#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "shardwire/export.h"

namespace shardwire {

/// The numbers travel between processes and never change.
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
};

SHARDWIRE_API std::size_t element_size(DType dtype);
/// PyTorch's name, such as "bfloat16".
SHARDWIRE_API std::string_view to_string(DType dtype);
/// Takes "bfloat16", "torch.bfloat16", "bf16" and the like, in any case.
SHARDWIRE_API DType parse_dtype(std::string_view name);

}  // namespace shardwire
