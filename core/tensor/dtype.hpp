#pragma once

#include <array>

#include "shardwire/dtype.hpp"

namespace shardwire {

inline constexpr auto kAllDTypes = [] {
  std::array<DType, static_cast<std::size_t>(DType::Int7) + 1> all{};
  for (std::size_t i = 0; i < all.size(); ++i) all.at(i) = static_cast<DType>(i);
  return all;
}();

/// True for the types that can be cast to and from. Other floating formats only move.
bool is_floating(DType dtype);

/// More than 1 for packed FP4 and FP6.
std::int64_t values_per_element(DType dtype);

}  // namespace shardwire
