#include "layout/changes.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::layout {
namespace {

void add_marks(std::uint64_t& word, std::uint64_t bits) {
  if (bits != 0) std::atomic_ref(word).fetch_or(bits, std::memory_order_relaxed);
}

template <std::int64_t Unit>
void copy_and_mark_each(NewValues values, const std::byte* before, std::byte* destination,
                        std::uint64_t* words) {
  const std::int64_t first = values.offset / Unit;
  const std::int64_t end = first + (values.length / Unit);
  for (std::int64_t element = first; element < end;) {
    const std::int64_t word = element / kMarksPerWord;
    std::uint64_t bits = 0;
    for (; element < std::min(end, (word + 1) * kMarksPerWord); ++element) {
      const std::byte* value = values.data + ((element - first) * Unit);
      const bool differs = std::memcmp(value, before + (element * Unit), Unit) != 0;
      bits |= static_cast<std::uint64_t>(differs) << (element % kMarksPerWord);
      std::memcpy(destination + (element * Unit), value, Unit);
    }
    add_marks(words[word], bits);
  }
}

#ifdef __x86_64__
/// A bit for each element of a cache line that is the same in `left` and `right`.
template <std::int64_t Unit>
[[gnu::target("avx2")]] std::uint64_t equal_elements(const __m256i* left, const __m256i* right) {
  std::uint64_t bits = 0;
  if constexpr (Unit == 2) {
    const __m256i low = _mm256_cmpeq_epi16(_mm256_loadu_si256(left), _mm256_loadu_si256(right));
    const __m256i high =
        _mm256_cmpeq_epi16(_mm256_loadu_si256(left + 1), _mm256_loadu_si256(right + 1));
    // Packing interleaves the halves of the two.
    const __m256i packed = _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0b11'01'10'00);
    return static_cast<std::uint32_t>(_mm256_movemask_epi8(packed));
  }
  for (std::int64_t half = 0; half < 2; ++half) {
    const __m256i a = _mm256_loadu_si256(left + half);
    const __m256i b = _mm256_loadu_si256(right + half);
    int mask = 0;
    if constexpr (Unit == 1) mask = _mm256_movemask_epi8(_mm256_cmpeq_epi8(a, b));
    if constexpr (Unit == 4)
      mask = _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(a, b)));
    if constexpr (Unit == 8)
      mask = _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(a, b)));
    bits |= std::uint64_t{static_cast<std::uint32_t>(mask)} << (half * 32 / Unit);
  }
  return bits;
}

/// For the elements of whole words.
template <std::int64_t Unit>
[[gnu::target("avx2")]] void copy_and_mark_words(NewValues values, const std::byte* before,
                                                 std::byte* destination, std::uint64_t* words) {
  constexpr std::int64_t kVectors = 2 * Unit;
  constexpr std::int64_t kBytes = kMarksPerWord * Unit;
  const bool in_place = before == destination;
  const bool streams =
      !in_place && std::bit_cast<std::uintptr_t>(destination) % kCacheLineBytes == 0;
  for (std::int64_t done = 0; done < values.length; done += kBytes) {
    const std::int64_t offset = values.offset + done;
    const auto* from = reinterpret_cast<const __m256i*>(values.data + done);
    const auto* old = reinterpret_cast<const __m256i*>(before + offset);
    auto* to = reinterpret_cast<__m256i*>(destination + offset);
    std::uint64_t equal = 0;
#pragma GCC unroll 8
    for (std::int64_t line = 0; line < Unit; ++line) {
      prefetch_onward(from + (2 * line));
      prefetch_onward(old + (2 * line));
      equal |= equal_elements<Unit>(from + (2 * line), old + (2 * line))
               << (line * kMarksPerWord / Unit);
    }
    if (equal != UINT64_MAX) {
      words[offset / kBytes] = ~equal;
    } else if (in_place) {
      continue;
    }
#pragma GCC unroll 16
    for (std::int64_t i = 0; i < kVectors; ++i) {
      const __m256i vector = _mm256_loadu_si256(from + i);
      streams ? _mm256_stream_si256(to + i, vector) : _mm256_storeu_si256(to + i, vector);
    }
  }
  if (streams) _mm_sfence();
}
#endif

template <std::int64_t Unit>
void copy_and_mark_units(NewValues values, const std::byte* before, std::byte* destination,
                         std::uint64_t* words) {
#ifdef __x86_64__
  constexpr std::int64_t kBytes = kMarksPerWord * Unit;
  const std::int64_t head = round_up(values.offset, kBytes) - values.offset;
  const std::int64_t body = (values.length - head) / kBytes * kBytes;
  if (body > 0 && __builtin_cpu_supports("avx2")) {
    copy_and_mark_each<Unit>({values.data, values.offset, head}, before, destination, words);
    copy_and_mark_words<Unit>({values.data + head, values.offset + head, body}, before, destination,
                              words);
    values = {values.data + head + body, values.offset + head + body, values.length - head - body};
  }
#endif
  copy_and_mark_each<Unit>(values, before, destination, words);
}

}  // namespace

std::uint64_t bits_between(std::int64_t word, std::int64_t first, std::int64_t end) {
  const std::int64_t start = word * kMarksPerWord;
  return (UINT64_MAX << std::max<std::int64_t>(first - start, 0)) &
         (UINT64_MAX >> std::max<std::int64_t>(start + kMarksPerWord - end, 0));
}

void Marks::set(std::int64_t offset, std::int64_t length) const {
  const int shift = std::countr_zero(static_cast<std::uint64_t>(unit));
  const std::int64_t first = offset >> shift;
  const std::int64_t end = (offset + length + unit - 1) >> shift;
  for (std::int64_t word = first / kMarksPerWord; word * kMarksPerWord < end; ++word) {
    add_marks(words[word], bits_between(word, first, end));
  }
}

void copy_and_mark(NewValues values, const std::byte* before, std::byte* destination, Marks marks) {
  constexpr std::array kByWidth = {copy_and_mark_units<1>, copy_and_mark_units<2>,
                                   copy_and_mark_units<4>, copy_and_mark_units<8>};
  kByWidth.at(std::countr_zero(static_cast<std::uint64_t>(marks.unit)))(values, before, destination,
                                                                        marks.words);
}

}  // namespace shardwire::layout
