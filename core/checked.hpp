#pragma once

#include <cstdint>

#include "core/fail.hpp"

namespace shardwire {

inline std::int64_t checked_add(std::int64_t left, std::int64_t right) {
  std::int64_t sum = 0;
  if (__builtin_add_overflow(left, right, &sum)) {
    invalid("the size {} + {} overflows 64 bits", left, right);
  }
  return sum;
}

inline std::int64_t checked_multiply(std::int64_t left, std::int64_t right) {
  std::int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) {
    invalid("the size {} x {} overflows 64 bits", left, right);
  }
  return product;
}

inline std::int64_t divide_up(std::int64_t value, std::int64_t divisor) {
  return (value / divisor) + (value % divisor != 0 ? 1 : 0);
}

inline std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return checked_multiply(divide_up(value, multiple), multiple);
}

}  // namespace shardwire
