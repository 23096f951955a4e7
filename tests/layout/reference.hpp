#pragma once

// Slow and plain versions of what layout/ does, an element or a byte at a time.

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <ostream>
#include <random>
#include <utility>
#include <vector>

#include "core/text.hpp"
#include "shardwire/slice.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire {

inline void PrintTo(const StridedCopy& copy, std::ostream* out) {
  *out << copy.run_length << " bytes from " << copy.source_offset << " to "
       << copy.destination_offset;
  for (const auto& loop : copy.loops) {
    *out << ' ' << format_shape({loop.count, loop.source_stride, loop.destination_stride});
  }
}

}  // namespace shardwire

namespace shardwire::test {

inline constexpr std::int64_t kHuge = std::int64_t{1} << 40;

/// The same numbers with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  /// Both ends included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(high - low + 1));
  }
  bool one_in(std::int64_t cases) { return between(1, cases) == 1; }
  std::int64_t pick(const Shape& values) { return values[between(0, std::ssize(values) - 1)]; }

  Shape shape(std::int64_t rank, std::int64_t low, std::int64_t high) {
    Shape sizes(rank);
    for (std::int64_t& size : sizes) size = between(low, high);
    return sizes;
  }

  /// Byte strides of a view without overlap, whose dims may be permuted, padded and reversed.
  Shape strides(const Shape& shape, std::int64_t element_size) {
    Shape order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    for (std::int64_t i = one_in(2) ? std::ssize(order) - 1 : 0; i > 0; --i) {
      std::swap(order[i], order[between(0, i)]);
    }
    Shape result(shape.size());
    std::int64_t step = element_size;
    for (const std::int64_t dim : order) {
      if (one_in(4)) step += element_size * between(1, 3);
      result[dim] = one_in(6) ? -step : step;
      step *= std::max<std::int64_t>(shape[dim], 1);
    }
    return result;
  }

 private:
  std::mt19937_64 engine_;
};

/// Each of `sums` plus each of `terms`, with the terms varying fastest.
inline Shape add_each(const Shape& sums, const Shape& terms) {
  Shape result;
  for (const std::int64_t sum : sums) {
    for (const std::int64_t term : terms) result.push_back(sum + term);
  }
  return result;
}

/// Where each element of a view starts, in row-major order.
inline Shape element_offsets(std::int64_t first, const Shape& shape, const Shape& strides) {
  Shape offsets = {first};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    Shape steps;
    for (std::int64_t i = 0; i < shape[dim]; ++i) steps.push_back(i * strides[dim]);
    offsets = add_each(offsets, steps);
  }
  return offsets;
}

/// The source and destination offsets of bytes.
using Moves = std::vector<std::pair<std::int64_t, std::int64_t>>;

/// In loop order.
inline Moves moves_of(const StridedCopy& copy) {
  Shape counts;
  Shape source_strides;
  Shape destination_strides;
  for (const auto& loop : copy.loops) {
    counts.push_back(loop.count);
    source_strides.push_back(loop.source_stride);
    destination_strides.push_back(loop.destination_stride);
  }
  const Shape from = element_offsets(copy.source_offset, counts, source_strides);
  const Shape to = element_offsets(copy.destination_offset, counts, destination_strides);
  Moves moves;
  for (std::size_t run = 0; run < from.size(); ++run) {
    for (std::int64_t i = 0; i < copy.run_length; ++i) {
      moves.emplace_back(from[run] + i, to[run] + i);
    }
  }
  return moves;
}

}  // namespace shardwire::test
