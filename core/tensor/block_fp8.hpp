#pragma once

#include <bit>
#include <cstdint>

#include "core/tensor/float_formats.hpp"

// The arithmetic and geometry of block FP8. All is constexpr, so that GPU code can use it too.
//
// A rank holds *rectangles* of a weight's matrices. The blocks cut a rectangle into *pieces*. A
// piece is *whole* if it is all of its block.
namespace shardwire::fp8 {

using Code = floats::Float8E4M3;
inline constexpr float kLargestCode = 448;

/// The bits of a float32 without its sign. They compare as the values do, with NaN above infinity.
using Magnitude = std::uint32_t;

constexpr Magnitude magnitude_of(float value) {
  return std::bit_cast<std::uint32_t>(value) & ~floats::kFloatSign;
}

constexpr bool is_finite(Magnitude magnitude) {
  return magnitude < floats::kFloatInfinity;
}

struct ScaleRule {
  float eps = 0;
  bool power_of_two = false;

  [[nodiscard]] constexpr float scale_for(Magnitude largest) const {
    const auto value = std::bit_cast<float>(largest);
    const float scale = (value > eps ? value : eps) / kLargestCode;
    if (!power_of_two) return scale;
    constexpr std::uint32_t kMantissa = (1U << floats::kFloatMantissaBits) - 1;
    return std::bit_cast<float>((std::bit_cast<std::uint32_t>(scale) + kMantissa) & ~kMantissa);
  }
};

constexpr std::uint8_t encode(float value, float scale) {
  return Code::narrow(value / scale);
}

/// The rows or the columns of a piece.
struct Span {
  std::int64_t start = 0;  ///< In its rectangle.
  std::int64_t size = 0;
  bool starts_block = false;
  bool ends_block = false;

  [[nodiscard]] constexpr bool is_whole() const { return starts_block && ends_block; }
};

/// The rows or the columns of a rectangle.
struct Axis {
  std::int64_t start = 0;  ///< In the matrix.
  std::int64_t size = 0;
  std::int64_t total = 0;  ///< The matrix's size.
  std::int64_t block = 1;

  [[nodiscard]] constexpr std::int64_t first_block() const { return start / block; }
  [[nodiscard]] constexpr std::int64_t pieces() const {
    return ((start + size - 1) / block) + 1 - first_block();
  }
  [[nodiscard]] constexpr bool starts_block() const { return start % block == 0; }
  [[nodiscard]] constexpr bool ends_block() const {
    return (start + size) % block == 0 || start + size == total;
  }
  [[nodiscard]] constexpr Span span(std::int64_t piece) const {
    const std::int64_t begin = ((first_block() + piece) * block) - start;
    const std::int64_t first = begin < 0 ? 0 : begin;
    const std::int64_t last = begin + block < size ? begin + block : size;
    return {first, last - first, begin >= 0, begin + block <= size || start + size == total};
  }
};

/// Where the values of a piece lie, and where its codes go. Strides are in bytes.
struct Piece {
  std::uint64_t values = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::uint64_t codes = 0;
  std::int64_t code_stride = 0;  ///< From row to row.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  /// Where the block's scale goes, or 0. It is published with the block's first element.
  std::uint64_t scale = 0;
  bool is_whole = false;
};

/// For deltas: a shard's codes or scales are compared with those of the last version as they are
/// stored, and each that differs gets a bit set.
struct Comparison {
  std::uint64_t marks = 0;   ///< The bits, or 0 to compare nothing.
  std::uint64_t first = 0;   ///< Where the element goes that the first bit stands for.
  std::uint64_t before = 0;  ///< Where that element is in the last version.
};

struct Rectangle {
  Axis rows;
  Axis columns;
  DType dtype = DType::Float32;
  std::uint64_t values = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 0;
  std::uint64_t codes = 0;
  std::int64_t code_stride = 0;
  std::uint64_t scales = 0;
  std::int64_t scale_stride = 0;
  Comparison of_codes{};
  Comparison of_scales{};
  /// Its pieces have the entries from this one on, row by row, in a table of largest magnitudes.
  std::int64_t first_piece = 0;

  [[nodiscard]] constexpr std::int64_t pieces() const { return rows.pieces() * columns.pieces(); }
  [[nodiscard]] constexpr bool is_whole() const {
    return rows.starts_block() && rows.ends_block() && columns.starts_block() &&
           columns.ends_block();
  }

  [[nodiscard]] constexpr Piece piece(std::int64_t down, std::int64_t across) const {
    const Span high = rows.span(down);
    const Span wide = columns.span(across);
    const std::int64_t scale_row = down - (rows.starts_block() ? 0 : 1);
    const std::int64_t scale_column = across - (columns.starts_block() ? 0 : 1);
    const std::uint64_t scale =
        scales + (scale_row * scale_stride) + (scale_column * sizeof(float));
    return {values + (high.start * row_stride) + (wide.start * column_stride),
            row_stride,
            column_stride,
            codes + (high.start * code_stride) + wide.start,
            code_stride,
            high.size,
            wide.size,
            high.starts_block && wide.starts_block ? scale : 0,
            high.is_whole() && wide.is_whole()};
  }
};

enum class Pass : std::uint8_t {
  /// Enters the largest magnitude of each piece in the table, and encodes the whole pieces.
  Measure,
  /// Encodes the other pieces, for which the table now has the largest magnitudes of their blocks.
  Finish,
};

}  // namespace shardwire::fp8
