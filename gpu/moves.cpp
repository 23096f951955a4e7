#include "gpu/moves.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/fail.hpp"
#include "layout/copies.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::gpu {
namespace {

using Loop = StridedCopy::Loop;

/// Keeps a move's indices within 32 bits, where a GPU divides quickly.
constexpr std::int64_t kMoveBytes = kGiB;
/// A contiguous run of fewer units is not worth cutting into an unaligned head, a body and a tail.
constexpr std::int64_t kShortestBody = 4;

/// The widest unit that divides all the numbers whose bits are in `bits`.
std::int64_t widest_unit(std::uint64_t bits) {
  return std::int64_t{1} << std::countr_zero(bits | sizeof(Wide));
}

std::uint64_t stride_bits(const StridedCopy& copy) {
  std::uint64_t bits = 0;
  for (const Loop& loop : copy.loops) bits |= loop.source_stride | loop.destination_stride;
  return bits;
}

/// Puts first the dims along which each end is contiguous, if those are two that fill a tile.
bool order_for_tiles(std::vector<Loop>& dims, std::int64_t width) {
  const auto along = [&](std::int64_t Loop::* stride) {
    return std::ranges::find_if(
        dims, [&](const Loop& dim) { return dim.*stride == width && dim.count >= kTileEdge / 2; });
  };
  const auto read = along(&Loop::source_stride);
  const auto written = along(&Loop::destination_stride);
  if (read == dims.end() || written == dims.end() || read == written) return false;
  std::iter_swap(dims.begin() + 1, written);
  std::iter_swap(dims.begin(), read == dims.begin() + 1 ? written : read);
  return true;
}

class MovePlanner {
 public:
  void add(const Copy& copy) {
    const StridedCopy simple = layout::simplify(copy.copy);
    for (layout::RunCursor cursor(simple); !cursor.done();) {
      const StridedCopy piece = cursor.take(kMoveBytes);
      if (copy.from != copy.to || copy.marks != nullptr) {
        add_elements(copy, piece);
      } else {
        add_plain(std::bit_cast<std::uint64_t>(copy.source) + piece.source_offset,
                  std::bit_cast<std::uint64_t>(copy.destination) + piece.destination_offset, piece);
      }
    }
  }

  std::vector<Move> moves;
  std::uint64_t sum = 0;  ///< If not 0, copies are added as digests to the sum at this address.

 private:
  void add_plain(std::uint64_t source, std::uint64_t destination, const StridedCopy& copy) {
    const std::int64_t width = widest_unit((source - destination) | stride_bits(copy));
    const std::int64_t length = copy.run_length;
    if (length < kShortestBody * width) {
      add_runs(source, destination, length, copy);
      return;
    }
    const auto head = static_cast<std::int64_t>(-source % width);
    const std::int64_t tail = head + ((length - head) / width * width);
    add_runs(source, destination, head, copy);
    add_runs(source + head, destination + head, tail - head, copy);
    add_runs(source + tail, destination + tail, length - tail, copy);
  }

  void add_runs(std::uint64_t source, std::uint64_t destination, std::int64_t length,
                const StridedCopy& copy) {
    if (length == 0) return;
    const std::int64_t width = widest_unit(source | destination | length | stride_bits(copy));
    std::vector<Loop> dims(copy.loops.rbegin(), copy.loops.rend());
    if (length > width || dims.empty()) dims.insert(dims.begin(), {length / width, width, width});
    const bool tiled =
        sum == 0 && std::cmp_less(width, sizeof(Wide)) && order_for_tiles(dims, width);
    add_dims({.source = source,
              .destination = destination,
              .result = sum,
              .kind = sum != 0 ? Move::Kind::Digest
                      : tiled  ? Move::Kind::Transpose
                               : Move::Kind::Copy,
              .width = static_cast<std::uint8_t>(width)},
             dims);
  }

  /// With one unit for each element, as a cast and marks need.
  void add_elements(const Copy& cast, const StridedCopy& copy) {
    const auto from = static_cast<std::int64_t>(element_size(cast.from));
    const auto to = static_cast<std::int64_t>(element_size(cast.to));
    const Move move{.source = std::bit_cast<std::uint64_t>(cast.source) + copy.source_offset,
                    .destination = std::bit_cast<std::uint64_t>(cast.destination) +
                                   (copy.destination_offset / from * to),
                    .result = std::bit_cast<std::uint64_t>(cast.overflowed),
                    .marks = std::bit_cast<std::uint64_t>(cast.marks),
                    .marked = std::bit_cast<std::uint64_t>(cast.destination),
                    .before = std::bit_cast<std::uint64_t>(cast.before),
                    .kind = cast.from != cast.to ? Move::Kind::Cast : Move::Kind::Copy,
                    .width = static_cast<std::uint8_t>(from),
                    .from = cast.from,
                    .to = cast.to};
    if (widest_unit(move.source | stride_bits(copy)) < from || widest_unit(move.destination) < to) {
      invalid("a GPU can cast or compare only a tensor whose elements are aligned");
    }
    std::vector<Loop> dims = {{copy.run_length / from, from, from}};
    dims.insert(dims.end(), copy.loops.rbegin(), copy.loops.rend());
    for (Loop& dim : dims) dim.destination_stride = dim.destination_stride / from * to;
    add_dims(move, dims);
  }

  /// Dims that a move has no room for are unrolled.
  void add_dims(Move move, std::span<const Loop> dims) {
    if (dims.size() > kMoveDims) {
      for (std::int64_t turn = 0; turn < dims.back().count; ++turn) {
        add_dims(move, dims.first(dims.size() - 1));
        move.source += dims.back().source_stride;
        move.destination += dims.back().destination_stride;
      }
      return;
    }
    move.units = 1;
    for (const Loop& dim : dims) {
      move.source_strides[move.rank] = dim.source_stride;
      move.destination_strides[move.rank] = dim.destination_stride;
      move.counts[move.rank++] = dim.count;
      move.units *= dim.count;
    }
    move.first_block = blocks_;
    blocks_ += count_blocks(move);
    if (blocks_ > INT32_MAX) {
      fail(ErrorCode::LimitExceeded, "a batch is too large for one kernel; use smaller batches");
    }
    moves.push_back(move);
  }

  std::int64_t blocks_ = 0;
};

}  // namespace

std::vector<Move> plan_moves(std::span<const Copy> copies) {
  MovePlanner planner;
  planner.moves.reserve(copies.size());
  for (const Copy& copy : copies) planner.add(copy);
  return std::move(planner.moves);
}

std::vector<Move> plan_digests(std::span<const PlacedBytes> all, std::uint64_t sums) {
  MovePlanner planner;
  planner.moves.reserve(all.size());
  for (const PlacedBytes& bytes : all) {
    planner.sum = sums + (bytes.tag * sizeof(std::uint64_t));
    planner.add({bytes.data, nullptr, bytes.copy});
  }
  return std::move(planner.moves);
}

}  // namespace shardwire::gpu
