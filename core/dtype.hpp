#pragma once

#include <array>

#include "shardwire/dtype.hpp"

namespace shardwire {

inline constexpr std::array kAllDTypes = {
    DType::Bool,       DType::UInt8,      DType::Int8,      DType::UInt16,    DType::Int16,
    DType::UInt32,     DType::Int32,      DType::UInt64,    DType::Int64,     DType::Float16,
    DType::BFloat16,   DType::Float32,    DType::Float64,   DType::Complex32, DType::Complex64,
    DType::Complex128, DType::Float8E4M3, DType::Float8E5M2};

/// True for the real floating types, FP8 included.
bool is_floating(DType dtype);

}  // namespace shardwire
