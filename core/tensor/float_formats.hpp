#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "shardwire/dtype.hpp"

// Each floating type's way to and from float32. All is constexpr, so that GPU code can use it too.
namespace shardwire::floats {

inline constexpr std::uint32_t kFloatSign = 0x80000000U;
inline constexpr std::uint32_t kFloatInfinity = 0x7f800000U;
inline constexpr unsigned kFloatMantissaBits = 23;
inline constexpr unsigned kFloatBias = 127;

constexpr std::uint32_t shift_to_nearest_even(std::uint32_t value, unsigned bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1U)) >> bits;
}

template <class Real>
struct Native {
  using Bits = Real;
  static constexpr float widen(Real value) { return static_cast<float>(value); }
  static constexpr Real narrow(float value) { return value; }
  static constexpr bool is_infinite(Real value) {
    constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
    return value == kInfinity || value == -kInfinity;
  }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static constexpr float widen(Bits bits) {
    return std::bit_cast<float>(std::uint32_t{bits} << 16U);
  }
  static constexpr Bits narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return (bits & ~kFloatSign) > kFloatInfinity ? 0x7fc0 : shift_to_nearest_even(bits, 16);
  }
  static constexpr bool is_infinite(Bits bits) { return (bits & 0x7fffU) == 0x7f80U; }
};

/// A float with a narrower exponent. One without infinities uses the top exponent for numbers.
template <class Storage, unsigned MantissaBits, bool HasInfinity>
struct Narrow {
  using Bits = Storage;
  static constexpr unsigned kWidth = 8 * sizeof(Bits);
  static constexpr unsigned kBias = (1U << (kWidth - MantissaBits - 2)) - 1;
  static constexpr unsigned kDropped = kFloatMantissaBits - MantissaBits;
  static constexpr std::uint32_t kNan = (1U << (kWidth - 1)) - 1;
  static constexpr std::uint32_t kInfinity = kNan >> MantissaBits << MantissaBits;
  /// With no infinity, overflow saturates at the largest number.
  static constexpr std::uint32_t kOverflow = HasInfinity ? kInfinity : kNan - 1;
  static constexpr std::uint32_t kRebias = (kFloatBias - kBias) << kFloatMantissaBits;
  static constexpr std::uint32_t kSmallestNormal = kRebias + (1U << kFloatMantissaBits);
  /// Floats just above this one are spaced as this type's subnormals are.
  static constexpr std::uint32_t kSubnormalBase =
      kSmallestNormal + (kDropped << kFloatMantissaBits);

  static constexpr float widen(Bits bits) {
    const std::uint32_t magnitude = bits & kNan;
    auto value = std::bit_cast<float>((magnitude << kDropped) + kRebias);
    if (magnitude >> MantissaBits == 0) {
      value =
          std::bit_cast<float>(kSubnormalBase + magnitude) - std::bit_cast<float>(kSubnormalBase);
    } else if (HasInfinity && magnitude == kInfinity) {
      value = std::numeric_limits<float>::infinity();
    } else if (magnitude > kOverflow) {
      value = std::numeric_limits<float>::quiet_NaN();
    }
    return magnitude == bits ? value : -value;
  }

  static constexpr Bits narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & ~kFloatSign;
    std::uint32_t narrowed = kNan;
    if (magnitude < kSmallestNormal) {
      const float sum = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kSubnormalBase);
      narrowed = std::bit_cast<std::uint32_t>(sum) - kSubnormalBase;
    } else if (magnitude <= kFloatInfinity) {
      narrowed = shift_to_nearest_even(magnitude - kRebias, kDropped);
      narrowed = narrowed > kOverflow ? kOverflow : narrowed;
    }
    return narrowed | ((bits & kFloatSign) >> (32 - kWidth));
  }

  static constexpr bool is_infinite(Bits bits) { return HasInfinity && (bits & kNan) == kInfinity; }
};

using Float16 = Narrow<std::uint16_t, 10, true>;
using Float8E4M3 = Narrow<std::uint8_t, 3, false>;

/// Calls `visitor` with the format of a floating `dtype`.
template <class Visitor>
constexpr void visit_format(DType dtype, Visitor visitor) {
  if (dtype == DType::Float32) {
    visitor(Native<float>{});
  } else if (dtype == DType::BFloat16) {
    visitor(BFloat16{});
  } else if (dtype == DType::Float16) {
    visitor(Float16{});
  } else if (dtype == DType::Float8E5M2) {
    visitor(Narrow<std::uint8_t, 2, true>{});
  } else if (dtype == DType::Float8E4M3) {
    visitor(Float8E4M3{});
  } else {
    visitor(Native<double>{});
  }
}

}  // namespace shardwire::floats
