#include "layout/digest.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "layout/host_copy.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::layout {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr auto kWordWeights = [] {
  std::array<std::uint32_t, kDigestBlockWords> weights{};
  for (std::uint64_t i = 0; i < kDigestBlockWords; ++i) {
    weights[i] = word_weight(i);
  }
  return weights;
}();

std::uint64_t digest_byte(std::byte value, std::uint64_t offset) {
  return (std::to_integer<std::uint64_t>(value) << (8 * (offset % kDigestWordBytes))) *
         kWordWeights[offset / kDigestWordBytes];
}

#ifdef __x86_64__
constexpr std::uint64_t kVectorWords = sizeof(__m256i) / kDigestWordBytes;

[[gnu::target("avx2")]] std::uint64_t digest_vectors(const std::byte* bytes,
                                                     const std::uint32_t* weights,
                                                     std::uint64_t count) {
  __m256i sums = _mm256_setzero_si256();
  for (std::uint64_t i = 0; i < count; ++i) {
    if (i % 2 == 0) prefetch_onward(bytes + (i * sizeof(__m256i)));
    const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes) + i);
    const __m256i factors = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(weights) + i);
    sums = _mm256_add_epi64(sums, _mm256_mul_epu32(words, factors));
    sums = _mm256_add_epi64(
        sums, _mm256_mul_epu32(_mm256_srli_epi64(words, 32), _mm256_srli_epi64(factors, 32)));
  }
  // Not through an array, for which GCC keeps `sums` in memory throughout the loop.
  const __m128i halves =
      _mm_add_epi64(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
  return _mm_cvtsi128_si64(_mm_add_epi64(halves, _mm_unpackhi_epi64(halves, halves)));
}
#endif

/// `offset` counts from the start of a block, which the bytes do not leave.
std::uint64_t digest_in_block(const std::byte* bytes, std::uint64_t length, std::uint64_t offset) {
  std::uint64_t sum = 0;
  std::uint64_t done = 0;
  for (; done < length && (offset + done) % kDigestWordBytes != 0; ++done) {
    sum += digest_byte(bytes[done], offset + done);
  }
  const std::uint64_t words = (length - done) / kDigestWordBytes;
  const std::uint32_t* weights = kWordWeights.data() + ((offset + done) / kDigestWordBytes);
  std::uint64_t i = 0;
#ifdef __x86_64__
  if (words >= kVectorWords && __builtin_cpu_supports("avx2")) {
    sum += digest_vectors(bytes + done, weights, words / kVectorWords);
    i = words / kVectorWords * kVectorWords;
  }
#endif
  for (; i < words; ++i) {
    std::uint32_t word = 0;
    std::memcpy(&word, bytes + done + (i * kDigestWordBytes), kDigestWordBytes);
    sum += std::uint64_t{word} * weights[i];
  }
  for (done += words * kDigestWordBytes; done < length; ++done) {
    sum += digest_byte(bytes[done], offset + done);
  }
  return sum;
}

}  // namespace

std::uint64_t digest_run(const std::byte* bytes, std::uint64_t length, std::uint64_t offset) {
  std::uint64_t sum = 0;
  while (length > 0) {
    const std::uint64_t part = std::min(length, kDigestBlockBytes - (offset % kDigestBlockBytes));
    sum += digest_in_block(bytes, part, offset % kDigestBlockBytes) *
           block_weight(offset / kDigestBlockBytes);
    bytes += part;
    offset += part;
    length -= part;
  }
  return sum;
}

std::uint64_t digest_on_host(const StridedCopy& copy, const std::byte* source) {
  std::uint64_t sum = 0;
  for (RunCursor run(copy); !run.done(); run.advance(run.length())) {
    sum += digest_run(source + run.source_offset(), run.length(), run.destination_offset());
  }
  return sum;
}

}  // namespace shardwire::layout
