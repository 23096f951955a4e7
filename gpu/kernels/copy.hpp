#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/tensor/float_formats.hpp"

#ifdef __CUDACC__
#define SHARDWIRE_KERNEL_CODE __device__ __forceinline__
#define SHARDWIRE_UNROLL _Pragma("unroll")
#else
#define SHARDWIRE_KERNEL_CODE inline
#define SHARDWIRE_UNROLL
#endif

// What the threads of the copy kernel do. It compiles for the host too, where it can be tested.
// NOLINTBEGIN(modernize-avoid-c-arrays): these stay in a GPU's registers.
namespace shardwire::gpu {

/// The parameters of each are a table of its jobs, and their number as a `std::uint32_t`.
enum class Kernel : std::uint8_t { Move, Quantize, Digest, Hash, Delta };
inline constexpr std::array kKernelNames = {"shardwire_move", "shardwire_quantize",
                                            "shardwire_digest", "shardwire_hash",
                                            "shardwire_delta"};

inline constexpr std::uint32_t kBlockThreads = 256;
/// A thread loads this many units before it stores any, to keep the memory busy.
inline constexpr std::uint32_t kUnitsInFlight = 4;
inline constexpr std::uint32_t kBlockUnits = 2 * kUnitsInFlight * kBlockThreads;
inline constexpr std::uint32_t kTileEdge = 32;
inline constexpr int kMoveDims = 5;

/// A strided copy of fewer than 2^31 aligned units of `width` bytes. Dim 0 varies fastest.
struct Move {
  enum class Kind : std::uint8_t {
    Copy,
    Transpose,  ///< Dim 0 is contiguous at the source, and dim 1 at the destination.
    Cast,
    Digest,  ///< For that kernel. The destination is no address, but gives the weights.
  };

  std::uint64_t source = 0;
  std::uint64_t destination = 0;
  std::uint64_t result = 0;  ///< The address of a Digest's sum, or of a Cast's flag for overflow.
  // As in `Copy`, or 0. `marked` is the destination that the first mark stands for.
  std::uint64_t marks = 0;
  std::uint64_t marked = 0;
  std::uint64_t before = 0;
  std::int64_t source_strides[kMoveDims] = {};
  std::int64_t destination_strides[kMoveDims] = {};
  std::uint32_t counts[kMoveDims] = {};
  std::uint32_t units = 0;
  std::uint32_t first_block = 0;
  std::uint8_t rank = 0;
  Kind kind = Kind::Copy;
  std::uint8_t width =
      1;  ///< Of a unit at the source: 1, 2, 4, 8, or 16 unless it is turned or cast.
  DType from = DType::UInt8;
  DType to = DType::UInt8;
};

/// A block's shared memory. The extra column spreads a column over all banks.
struct Tile {
  std::uint64_t units[kTileEdge][kTileEdge + 1];
};

struct alignas(16) Wide {
  std::uint64_t low;
  std::uint64_t high;
};

constexpr std::uint32_t groups_of(std::uint32_t count, std::uint32_t size) {
  return (count + size - 1) / size;
}

constexpr std::uint32_t count_blocks(const Move& move) {
  if (move.kind != Move::Kind::Transpose) return groups_of(move.units, kBlockUnits);
  const std::uint32_t planes = move.units / move.counts[0] / move.counts[1];
  return planes * groups_of(move.counts[0], kTileEdge) * groups_of(move.counts[1], kTileEdge);
}

template <class Job>
SHARDWIRE_KERNEL_CODE const Job& find_job(const Job* jobs, std::uint32_t count,
                                          std::uint32_t block) {
  while (count > 1) {
    const std::uint32_t half = count / 2;
    if (jobs[half].first_block <= block) jobs += half;
    count -= half;
  }
  return *jobs;
}

struct Addresses {
  std::uint64_t source;
  std::uint64_t destination;
};

/// Where the unit lies that has this `index` over the dims from `First` on.
template <int First>
SHARDWIRE_KERNEL_CODE Addresses locate(const Move& move, std::uint32_t index) {
  Addresses at{move.source, move.destination};
  SHARDWIRE_UNROLL
  for (int dim = First; dim < kMoveDims; ++dim) {
    if (dim >= move.rank) break;
    const std::uint32_t outer = dim + 1 == move.rank ? 0 : index / move.counts[dim];
    const std::int64_t turn = index - (outer * move.counts[dim]);
    at.source += turn * move.source_strides[dim];
    at.destination += turn * move.destination_strides[dim];
    index = outer;
  }
  return at;
}

/// Whoever runs this code on the host defines it, and so sees every access.
void* reach_from_host(std::uint64_t address, std::size_t size, bool write);

template <class Unit>
SHARDWIRE_KERNEL_CODE Unit& unit_at(std::uint64_t address) {
#ifdef __CUDACC__
  return *reinterpret_cast<Unit*>(address);
#else
  return *static_cast<Unit*>(reach_from_host(address, sizeof(Unit), !std::is_const_v<Unit>));
#endif
}

/// Sets the marks in `bits`, from that of element `first` on. They lie in one 32-bit word. Few
/// elements change, so few threads come to this atomic operation.
SHARDWIRE_KERNEL_CODE void mark_elements(std::uint64_t marks, std::uint64_t first,
                                         std::uint32_t bits) {
  auto& word = unit_at<std::uint32_t>(marks + (first / 32 * sizeof(std::uint32_t)));
#ifdef __CUDACC__
  atomicOr(&word, bits << (first % 32));
#else
  word |= bits << (first % 32);
#endif
}

template <class Unit>
SHARDWIRE_KERNEL_CODE void store_unit(const Move& move, std::uint64_t address, Unit value) {
  if constexpr (std::is_integral_v<Unit>) {
    const std::uint64_t offset = address - move.marked;
    if (move.marks != 0 && unit_at<const Unit>(move.before + offset) != value) {
      mark_elements(move.marks, offset / sizeof(Unit), 1);
    }
  }
  unit_at<Unit>(address) = value;
}

template <class Unit>
SHARDWIRE_KERNEL_CODE void copy_units(const Move& move, std::uint32_t block, std::uint32_t thread) {
  const std::uint32_t start = block * kBlockUnits;
  for (std::uint32_t first = start + thread; first < start + kBlockUnits;
       first += kUnitsInFlight * kBlockThreads) {
    Unit units[kUnitsInFlight] = {};
    std::uint64_t destinations[kUnitsInFlight] = {};
    SHARDWIRE_UNROLL
    for (std::uint32_t i = 0; i < kUnitsInFlight; ++i) {
      if (first + (i * kBlockThreads) >= move.units) continue;
      const Addresses at = locate<0>(move, first + (i * kBlockThreads));
      units[i] = unit_at<const Unit>(at.source);
      destinations[i] = at.destination;
    }
    SHARDWIRE_UNROLL
    for (std::uint32_t i = 0; i < kUnitsInFlight; ++i) {
      if (first + (i * kBlockThreads) < move.units) store_unit(move, destinations[i], units[i]);
    }
  }
}

SHARDWIRE_KERNEL_CODE void cast_units(const Move& move, std::uint32_t block, std::uint32_t thread) {
  const std::uint32_t start = block * kBlockUnits;
  for (std::uint32_t index = start + thread; index < start + kBlockUnits && index < move.units;
       index += kBlockThreads) {
    const Addresses at = locate<0>(move, index);
    float value = 0;
    bool was_infinite = false;
    floats::visit_format(move.from, [&]<class From>(From) {
      const auto bits = unit_at<const typename From::Bits>(at.source);
      value = From::widen(bits);
      was_infinite = From::is_infinite(bits);
    });
    floats::visit_format(move.to, [&]<class To>(To) {
      const typename To::Bits result = To::narrow(value);
      store_unit(move, at.destination, result);
      if (To::is_infinite(result) && !was_infinite && move.result != 0) {
        unit_at<std::uint8_t>(move.result) = 1;
      }
    });
  }
}

/// A transpose takes two passes, with a barrier between them. Other moves need only the first.
enum class Pass : std::uint8_t { Load, Store };

/// Neighbouring threads touch neighbouring units in both passes.
template <class Unit>
SHARDWIRE_KERNEL_CODE void transpose_units(const Move& move, std::uint32_t block,
                                           std::uint32_t thread, Pass pass, Tile& tile) {
  const std::uint32_t across = groups_of(move.counts[0], kTileEdge);
  const std::uint32_t down = groups_of(move.counts[1], kTileEdge);
  const Addresses plane = locate<2>(move, block / across / down);
  for (std::uint32_t slow = thread / kTileEdge; slow < kTileEdge;
       slow += kBlockThreads / kTileEdge) {
    const std::uint32_t x = pass == Pass::Load ? thread % kTileEdge : slow;
    const std::uint32_t y = pass == Pass::Load ? slow : thread % kTileEdge;
    const std::int64_t first = (block % across * kTileEdge) + x;
    const std::int64_t second = (block / across % down * kTileEdge) + y;
    if (first >= move.counts[0] || second >= move.counts[1]) continue;
    if (pass == Pass::Load) {
      tile.units[y][x] = unit_at<const Unit>(plane.source + (first * move.source_strides[0]) +
                                             (second * move.source_strides[1]));
    } else {
      unit_at<Unit>(plane.destination + (first * move.destination_strides[0]) +
                    (second * move.destination_strides[1])) = static_cast<Unit>(tile.units[y][x]);
    }
  }
}

template <class Unit>
SHARDWIRE_KERNEL_CODE void move_units(const Move& move, std::uint32_t block, std::uint32_t thread,
                                      Pass pass, Tile& tile) {
  if (move.kind == Move::Kind::Transpose) {
    transpose_units<Unit>(move, block, thread, pass, tile);
  } else {
    copy_units<Unit>(move, block, thread);
  }
}

/// One thread's share of one pass. `block` counts over the whole launch.
SHARDWIRE_KERNEL_CODE void run_thread(const Move& move, std::uint32_t block, std::uint32_t thread,
                                      Pass pass, Tile& tile) {
  block -= move.first_block;
  if (move.kind == Move::Kind::Cast) {
    cast_units(move, block, thread);
  } else if (move.width == sizeof(Wide)) {
    copy_units<Wide>(move, block, thread);
  } else if (move.width == sizeof(std::uint64_t)) {
    move_units<std::uint64_t>(move, block, thread, pass, tile);
  } else if (move.width == sizeof(std::uint32_t)) {
    move_units<std::uint32_t>(move, block, thread, pass, tile);
  } else if (move.width == sizeof(std::uint16_t)) {
    move_units<std::uint16_t>(move, block, thread, pass, tile);
  } else {
    move_units<std::uint8_t>(move, block, thread, pass, tile);
  }
}

}  // namespace shardwire::gpu
// NOLINTEND(modernize-avoid-c-arrays)
