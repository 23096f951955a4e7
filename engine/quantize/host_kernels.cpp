#include "engine/quantize/host_kernels.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "shardwire/dtype.hpp"

namespace shardwire::engine {
namespace {

using fp8::Magnitude;

/// Calls `visit(value, row, column)`. The piece is a copy, which a write of a code cannot alias.
template <class Visitor>
void visit_values(const fp8::Piece piece, DType dtype, Visitor visit) {
  floats::visit_format(dtype, [piece, &visit]<class Format>(Format) {
    for (std::int64_t row = 0; row < piece.rows; ++row) {
      const auto* values = std::bit_cast<const std::byte*>(piece.values + (row * piece.row_stride));
      for (std::int64_t column = 0; column < piece.columns; ++column) {
        typename Format::Bits bits{};
        std::memcpy(&bits, values + (column * piece.column_stride), sizeof bits);
        visit(Format::widen(bits), row, column);
      }
    }
  });
}

Magnitude measure_portably(const fp8::Piece& piece, DType dtype) {
  Magnitude largest = 0;
  visit_values(piece, dtype, [&](float value, std::int64_t, std::int64_t) {
    largest = std::max(largest, fp8::magnitude_of(value));
  });
  return largest;
}

void encode_portably(const fp8::Piece& piece, DType dtype, float scale) {
  auto* codes = std::bit_cast<std::uint8_t*>(piece.codes);
  visit_values(piece, dtype,
               [=, stride = piece.code_stride](float value, std::int64_t row, std::int64_t column) {
                 codes[(row * stride) + column] = fp8::encode(value, scale);
               });
}

#ifdef __x86_64__
// NOLINTBEGIN(portability-simd-intrinsics): the portable loops are above.
#define SHARDWIRE_AVX2 [[gnu::target("avx2,f16c")]]

constexpr std::int64_t kLanes = 8;
constexpr std::size_t kVectorBytes = 32;
constexpr std::int64_t kCodesPerVector = kVectorBytes;

SHARDWIRE_AVX2 inline __m256i lanes_of(std::uint32_t bits) {
  return _mm256_set1_epi32(static_cast<int>(bits));
}

template <DType Type>
SHARDWIRE_AVX2 inline __m256 load_floats(std::uint64_t address) {
  if constexpr (Type == DType::Float32) {
    return _mm256_loadu_ps(std::bit_cast<const float*>(address));
  } else {
    const __m128i halves = _mm_loadu_si128(std::bit_cast<const __m128i*>(address));
    if constexpr (Type == DType::Float16) return _mm256_cvtph_ps(halves);
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
  }
}

/// Compares the values in their own type, in which 16 of the narrow ones fit a vector.
template <class Bits>
SHARDWIRE_AVX2 Bits largest_bits(const fp8::Piece& piece) {
  constexpr bool kWide = sizeof(Bits) == sizeof(float);
  const __m256i no_sign = lanes_of(kWide ? 0x7fffffff : 0x7fff7fff);
  __m256i largest = _mm256_setzero_si256();
  for (std::int64_t row = 0; row < piece.rows; ++row) {
    const auto* vectors = std::bit_cast<const __m256i*>(piece.values + (row * piece.row_stride));
    for (std::size_t i = 0; i < piece.columns * sizeof(Bits) / kVectorBytes; ++i) {
      const __m256i next = _mm256_and_si256(_mm256_loadu_si256(vectors + i), no_sign);
      largest = kWide ? _mm256_max_epu32(largest, next) : _mm256_max_epu16(largest, next);
    }
  }
  std::array<Bits, kVectorBytes / sizeof(Bits)> lanes{};
  std::memcpy(lanes.data(), &largest, sizeof largest);
  return std::ranges::max(lanes);
}

/// The codes of eight quotients, one in each lane.
SHARDWIRE_AVX2 inline __m256i round_to_codes(__m256 quotients) {
  using Code = fp8::Code;
  const __m256i bits = _mm256_castps_si256(quotients);
  const __m256i magnitudes = _mm256_andnot_si256(lanes_of(floats::kFloatSign), bits);
  const __m256i exponents = _mm256_max_epu32(
      _mm256_and_si256(bits, lanes_of(floats::kFloatInfinity)), lanes_of(Code::kSmallestNormal));
  // Floats just above this base are spaced as the codes with that exponent are. So adding it rounds
  // to nearest even, and leaves the number of steps in the low bits.
  const __m256i base =
      _mm256_add_epi32(exponents, lanes_of(Code::kSubnormalBase - Code::kSmallestNormal));
  const __m256 sum = _mm256_add_ps(_mm256_castsi256_ps(magnitudes), _mm256_castsi256_ps(base));
  const __m256i steps = _mm256_sub_epi32(_mm256_castps_si256(sum), base);
  const __m256i below = _mm256_srli_epi32(
      _mm256_sub_epi32(exponents, lanes_of(Code::kSmallestNormal)), Code::kDropped);
  const __m256i signs = _mm256_slli_epi32(_mm256_srli_epi32(bits, 31), 7);
  return _mm256_or_si256(_mm256_add_epi32(steps, below), signs);
}

template <DType Type>
SHARDWIRE_AVX2 void encode_vectors(const fp8::Piece piece, float scale) {
  constexpr std::int64_t kSize = Type == DType::Float32 ? 4 : 2;
  constexpr std::int64_t kStep = kLanes * kSize;
  const __m256 divisor = _mm256_set1_ps(scale);
  // Packing works within each half of a vector, and this undoes the order that it leaves.
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  for (std::int64_t row = 0; row < piece.rows; ++row) {
    std::uint64_t at = piece.values + (row * piece.row_stride);
    auto* codes = std::bit_cast<__m256i*>(piece.codes + (row * piece.code_stride));
    for (std::int64_t i = 0; i < piece.columns / kCodesPerVector; ++i, at += 4 * kStep) {
      const __m256i low = _mm256_packus_epi32(
          round_to_codes(_mm256_div_ps(load_floats<Type>(at), divisor)),
          round_to_codes(_mm256_div_ps(load_floats<Type>(at + kStep), divisor)));
      const __m256i high = _mm256_packus_epi32(
          round_to_codes(_mm256_div_ps(load_floats<Type>(at + (2 * kStep)), divisor)),
          round_to_codes(_mm256_div_ps(load_floats<Type>(at + (3 * kStep)), divisor)));
      _mm256_storeu_si256(codes + i,
                          _mm256_permutevar8x32_epi32(_mm256_packus_epi16(low, high), order));
    }
  }
}

#undef SHARDWIRE_AVX2
// NOLINTEND(portability-simd-intrinsics)

/// Takes the columns that fill vectors off the front of `rest`.
fp8::Piece take_vectors(fp8::Piece& rest, DType dtype) {
  const bool adjacent =
      dtype != DType::Float64 && std::cmp_equal(rest.column_stride, element_size(dtype));
  fp8::Piece vectors = rest;
  vectors.columns = adjacent ? rest.columns / kCodesPerVector * kCodesPerVector : 0;
  rest.values += vectors.columns * rest.column_stride;
  rest.codes += vectors.columns;
  rest.columns -= vectors.columns;
  return vectors;
}

Magnitude measure_avx2(const fp8::Piece& piece, DType dtype) {
  fp8::Piece rest = piece;
  const fp8::Piece vectors = take_vectors(rest, dtype);
  Magnitude largest = 0;
  if (dtype == DType::Float32) {
    largest = largest_bits<std::uint32_t>(vectors);
  } else if (vectors.columns > 0) {
    const auto bits = largest_bits<std::uint16_t>(vectors);
    largest = fp8::magnitude_of(dtype == DType::Float16 ? floats::Float16::widen(bits)
                                                        : floats::BFloat16::widen(bits));
  }
  return rest.columns == 0 ? largest : std::max(largest, measure_portably(rest, dtype));
}

void encode_avx2(const fp8::Piece& piece, DType dtype, float scale) {
  fp8::Piece rest = piece;
  const fp8::Piece vectors = take_vectors(rest, dtype);
  if (dtype == DType::Float32) encode_vectors<DType::Float32>(vectors, scale);
  if (dtype == DType::Float16) encode_vectors<DType::Float16>(vectors, scale);
  if (dtype == DType::BFloat16) encode_vectors<DType::BFloat16>(vectors, scale);
  if (rest.columns > 0) encode_portably(rest, dtype, scale);
}
#endif

}  // namespace

std::span<const Fp8Kernels> fp8_kernels() {
  static constexpr Fp8Kernels kPortable{"portable", measure_portably, encode_portably};
#ifdef __x86_64__
  static constexpr std::array kBoth = {Fp8Kernels{"avx2", measure_avx2, encode_avx2}, kPortable};
  // Every processor with AVX2 has F16C.
  if (__builtin_cpu_supports("avx2")) return kBoth;
#endif
  return {&kPortable, 1};
}

}  // namespace shardwire::engine
