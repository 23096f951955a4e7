#include <bit>
#include <cmath>
#include <limits>
#include <vector>

#include <gtest/gtest.h>

#include "core/tensor/convert.hpp"
#include "engine/quantize/host_kernels.hpp"
#include "tests/engine/quantize/fixture.hpp"

namespace shardwire::test {
namespace {

/// One row of values, which starts at an odd address.
class Row {
 public:
  Row(const std::vector<float>& values, DType dtype)
      : bytes_(1 + (values.size() * element_size(dtype))), codes_(values.size()), dtype_(dtype) {
    convert_floats(std::as_bytes(std::span(values)).data(), DType::Float32, &bytes_[1], dtype,
                   std::ssize(values));
  }

  fp8::Magnitude measure(const engine::Fp8Kernels& kernels) {
    return kernels.measure(piece(), dtype_);
  }
  const std::vector<std::uint8_t>& encode(const engine::Fp8Kernels& kernels, float scale) {
    kernels.encode(piece(), dtype_, scale);
    return codes_;
  }

 private:
  fp8::Piece piece() {
    return {.values = std::bit_cast<std::uint64_t>(&bytes_[1]),
            .column_stride = static_cast<std::int64_t>(element_size(dtype_)),
            .codes = std::bit_cast<std::uint64_t>(codes_.data()),
            .rows = 1,
            .columns = std::ssize(codes_)};
  }

  std::vector<std::byte> bytes_;
  std::vector<std::uint8_t> codes_;
  DType dtype_;
};

void expect_nearest_codes(const std::vector<float>& values, DType dtype, float scale) {
  std::vector<std::uint8_t> expected;
  expected.reserve(values.size());
  for (const float value : values) expected.push_back(nearest_code(value / scale));
  for (const engine::Fp8Kernels& kernels : engine::fp8_kernels()) {
    EXPECT_TRUE(Row(values, dtype).encode(kernels, scale) == expected)
        << kernels.name << ' ' << to_string(dtype) << ' ' << scale;
  }
}

TEST(Fp8Kernels, EncodeEveryHalfPrecisionValue) {
  for (const DType dtype : {DType::BFloat16, DType::Float16}) {
    for (const float largest : {1e-4F, 0.37F, 448.0F, 3e38F}) {
      std::vector<float> values;
      for (std::uint32_t bits = 0; bits <= 0xffff; ++bits) {
        const float value =
            dtype == DType::Float16 ? floats::Float16::widen(bits) : floats::BFloat16::widen(bits);
        if (std::abs(value) <= largest) values.push_back(value);
      }
      expect_nearest_codes(values, dtype, largest / 448);
    }
  }
}

TEST(Fp8Kernels, RoundTiesToEven) {
  std::vector<float> values;
  for (std::uint8_t code = 0; code < 126; ++code) {
    const float middle = (fp8::Code::widen(code) + fp8::Code::widen(code + 1)) / 2;
    for (const float value : {std::nextafter(middle, 0.0F), middle, std::nextafter(middle, 1e3F)}) {
      values.insert(values.end(), {value, -value});
    }
  }
  expect_nearest_codes(values, DType::Float32, 1);
}

TEST(Fp8Kernels, FindTheLargestInEveryLane) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const engine::Fp8Kernels& kernels : engine::fp8_kernels()) {
    for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32, DType::Float64}) {
      for (std::size_t at = 0; at < 70; ++at) {
        std::vector<float> values(70, 1.5);
        values[at] = -3;
        EXPECT_EQ(Row(values, dtype).measure(kernels), fp8::magnitude_of(3)) << kernels.name;
        for (const float bad : {kInfinity, -kInfinity, std::nanf(""), -std::nanf("")}) {
          values[at] = bad;
          EXPECT_FALSE(fp8::is_finite(Row(values, dtype).measure(kernels))) << kernels.name;
        }
      }
    }
  }
}

}  // namespace
}  // namespace shardwire::test
