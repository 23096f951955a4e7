#include "layout/line_copy.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "core/checked.hpp"
#include "core/limits.hpp"

namespace shardwire::layout {
namespace {

constexpr std::int64_t kLine = kCacheLineBytes;
/// Enough useful bytes on their way to hide the latency of memory.
constexpr std::int64_t kPrefetchBytes = 4 * kKiB;
/// In longer contiguous runs the processor's own prefetcher does better.
constexpr std::int64_t kLongestPrefetchedRun = 16 * kKiB;

// Each of these moves one line. `stream` needs an aligned destination.

struct PortableLines {
  static void copy(std::byte* to, const std::byte* from) { std::memcpy(to, from, kLine); }
  static void stream(std::byte* to, const std::byte* from) { copy(to, from); }
  static void finish() {}
};

#ifdef __x86_64__
struct Sse2Lines : PortableLines {
  static void stream(std::byte* to, const std::byte* from) {
    for (std::int64_t i = 0; i < kLine; i += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + i),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i)));
    }
  }
  static void finish() { _mm_sfence(); }
};

struct Avx2Lines : Sse2Lines {
  [[gnu::target("avx2")]] static void copy(std::byte* to, const std::byte* from) {
    const auto* halves = reinterpret_cast<const __m256i*>(from);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_loadu_si256(halves));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to) + 1, _mm256_loadu_si256(halves + 1));
  }
  [[gnu::target("avx2")]] static void stream(std::byte* to, const std::byte* from) {
    const auto* halves = reinterpret_cast<const __m256i*>(from);
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), _mm256_loadu_si256(halves));
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + 1, _mm256_loadu_si256(halves + 1));
  }
};

struct Avx512Lines : Sse2Lines {
  [[gnu::target("avx512f")]] static void copy(std::byte* to, const std::byte* from) {
    _mm512_storeu_si512(to, _mm512_loadu_si512(from));
  }
  [[gnu::target("avx512f")]] static void stream(std::byte* to, const std::byte* from) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), _mm512_loadu_si512(from));
  }
};
#endif

/// Into the second-level cache, which has more misses in flight than the first. The address may lie
/// outside the source, and so is a number.
void prefetch(const std::byte* from, std::int64_t ahead) {
  __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(from) + ahead), 0, 2);
}

/// Copies as much of a long run as it can four pages at a time, and returns how much that is.
/// Intel's prefetchers follow one stream in each page, so this keeps more loads in flight.
template <class Lines>
std::int64_t stream_pages_together(std::byte* to, const std::byte* from, std::int64_t length) {
  constexpr std::int64_t kPage = 4 * kKiB;
  constexpr std::int64_t kTogether = 4 * kPage;
  std::int64_t done = 0;
  for (; done + kTogether <= length; done += kTogether) {
    for (std::int64_t first = done; first < done + kPage; first += 2 * kLine) {
      for (std::int64_t at = first; at < done + kTogether; at += kPage) {
        prefetch(from + at, kTogether);
        prefetch(from + at + kLine, kTogether);
        Lines::stream(to + at, from + at);
        Lines::stream(to + at + kLine, from + at + kLine);
      }
    }
  }
  return done;
}

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

/// The contiguous runs that adjoin one at the destination, and so may share a cache line with it.
struct Neighbours {
  bool follows_another = false;
  const std::byte* next = nullptr;  ///< The source of the run that follows.
};

template <class Lines, bool Streaming, bool Prefetching>
void copy_run(std::byte* to, const std::byte* from, std::int64_t length, std::int64_t ahead,
              Neighbours neighbours) {
  std::int64_t done = Streaming ? -std::bit_cast<std::uintptr_t>(to) % kLine : 0;
  if (done != 0) {
    if (Prefetching) prefetch(from, ahead);
    if (!neighbours.follows_another) std::memcpy(to, from, done);
  }
  if (Streaming && !Prefetching && is_intel()) {
    done += stream_pages_together<Lines>(to + done, from + done, length - done);
  }
  for (; done + kLine <= length; done += kLine) {
    if (Prefetching) prefetch(from + done, ahead);
    if constexpr (Streaming) {
      Lines::stream(to + done, from + done);
    } else {
      Lines::copy(to + done, from + done);
    }
  }
  if (Prefetching) prefetch(from + length - 1, ahead);
  if (done == length) return;
  if (!Streaming || neighbours.next == nullptr) {
    std::memcpy(to + done, from + done, length - done);
    return;
  }
  // Writing a line in two parts would fetch it from memory, which stalls the stream.
  alignas(kLine) std::array<std::byte, 2 * kLine> both;
  Lines::copy(both.data(), from + length - kLine);
  Lines::copy(both.data() + kLine, neighbours.next);
  Lines::stream(to + done, both.data() + kLine - (length - done));
}

template <class Lines, bool Streaming>
void copy_lines(Plane plane, const std::byte* source, std::byte* destination) {
  const std::int64_t length = plane.run_length;
  const StridedCopy::Loop columns = plane.columns;
  const bool prefetching = columns.count > 1 && length <= kLongestPrefetchedRun;
  // The run that is fetched early lies in this row if the row is long, and else in a later one.
  const std::int64_t runs_ahead = divide_up(kPrefetchBytes, length);
  const std::int64_t ahead = runs_ahead < columns.count / 2 || plane.rows.count == 1
                                 ? runs_ahead * columns.source_stride
                                 : divide_up(runs_ahead, columns.count) * plane.rows.source_stride;
  const bool joined = Streaming && columns.destination_stride == length;
  for (std::int64_t row = 0; row < plane.rows.count; ++row) {
    for (std::int64_t column = 0; column < columns.count; ++column) {
      const std::byte* from =
          source + (row * plane.rows.source_stride) + (column * columns.source_stride);
      std::byte* to = destination + (row * plane.rows.destination_stride) +
                      (column * columns.destination_stride);
      const Neighbours neighbours{joined && column > 0, joined && column + 1 < columns.count
                                                            ? from + columns.source_stride
                                                            : nullptr};
      if (prefetching) {
        copy_run<Lines, Streaming, true>(to, from, length, ahead, neighbours);
      } else if constexpr (Streaming) {
        copy_run<Lines, true, false>(to, from, length, 0, neighbours);
      } else {
        std::memcpy(to, from, length);
      }
    }
  }
  if constexpr (Streaming) Lines::finish();
}

#ifdef __x86_64__
// Only a function that is compiled for wider instructions can have them inlined.
template <bool Streaming>
[[gnu::target("avx2"), gnu::flatten]] void copy_avx2(Plane plane, const std::byte* source,
                                                     std::byte* destination) {
  copy_lines<Avx2Lines, Streaming>(plane, source, destination);
}

template <bool Streaming>
[[gnu::target("avx512f"), gnu::flatten]] void copy_avx512(Plane plane, const std::byte* source,
                                                          std::byte* destination) {
  copy_lines<Avx512Lines, Streaming>(plane, source, destination);
}
#endif

std::vector<LineKernels> find_line_kernels() {
  std::vector<LineKernels> found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f"))
    found.push_back({"avx512", copy_avx512<false>, copy_avx512<true>});
  if (__builtin_cpu_supports("avx2")) found.push_back({"avx2", copy_avx2<false>, copy_avx2<true>});
  found.push_back({"sse2", copy_lines<Sse2Lines, false>, copy_lines<Sse2Lines, true>});
#endif
  found.push_back({"portable", copy_lines<PortableLines, false>, copy_lines<PortableLines, true>});
  return found;
}

}  // namespace

std::span<const LineKernels> line_kernels() {
  // Never destroyed: other threads may be copying during exit.
  static const auto* const kernels = new std::vector(find_line_kernels());
  return *kernels;
}

}  // namespace shardwire::layout
