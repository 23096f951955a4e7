#pragma once

#include <cstdint>

#include "gpu/kernels/copy.hpp"
#include "layout/digest.hpp"

// What the threads of the kernels do that take digests and hash samples. Both add to sums, so the
// order of threads does not matter. It compiles for the host too, where it can be tested.
// NOLINTBEGIN(modernize-avoid-c-arrays): these stay in a GPU's registers.
namespace shardwire::gpu {

SHARDWIRE_KERNEL_CODE void add_to_sum(std::uint64_t address, std::uint64_t value) {
#ifdef __CUDACC__
  atomicAdd(&unit_at<unsigned long long>(address), value);
#else
  unit_at<std::uint64_t>(address) += value;
#endif
}

/// Without its block's weight. `offset` counts from the start of that block, and is aligned.
template <class Unit>
SHARDWIRE_KERNEL_CODE std::uint64_t weigh_unit(Unit unit, std::uint32_t offset) {
  if constexpr (std::is_same_v<Unit, Wide>) {
    return weigh_unit(unit.low, offset) + weigh_unit(unit.high, offset + 8);
  } else if constexpr (std::is_same_v<Unit, std::uint64_t>) {
    return weigh_unit(static_cast<std::uint32_t>(unit), offset) +
           weigh_unit(static_cast<std::uint32_t>(unit >> 32U), offset + 4);
  } else {
    const std::uint32_t word = std::uint32_t{unit} << (8 * (offset % layout::kDigestWordBytes));
    return std::uint64_t{word} * layout::word_weight(offset / layout::kDigestWordBytes);
  }
}

template <class Unit>
SHARDWIRE_KERNEL_CODE std::uint64_t digest_units(const Move& move, std::uint32_t block,
                                                 std::uint32_t thread) {
  const std::uint32_t start = block * kBlockUnits;
  std::uint64_t sum = 0;
  for (std::uint32_t first = start + thread; first < start + kBlockUnits && first < move.units;
       first += kUnitsInFlight * kBlockThreads) {
    Unit units[kUnitsInFlight] = {};
    std::uint64_t offsets[kUnitsInFlight] = {};
    SHARDWIRE_UNROLL
    for (std::uint32_t i = 0; i < kUnitsInFlight; ++i) {
      if (first + (i * kBlockThreads) >= move.units) continue;
      const Addresses at = locate<0>(move, first + (i * kBlockThreads));
      units[i] = unit_at<const Unit>(at.source);
      offsets[i] = at.destination;
    }
    SHARDWIRE_UNROLL
    for (std::uint32_t i = 0; i < kUnitsInFlight; ++i) {
      sum += weigh_unit(units[i], offsets[i] % layout::kDigestBlockBytes) *
             layout::block_weight(offsets[i] / layout::kDigestBlockBytes);
    }
  }
  return sum;
}

/// What one thread adds to the sum at `move.result`. `block` counts over the whole launch.
SHARDWIRE_KERNEL_CODE std::uint64_t digest_share(const Move& move, std::uint32_t block,
                                                 std::uint32_t thread) {
  block -= move.first_block;
  switch (move.width) {
    case sizeof(Wide):
      return digest_units<Wide>(move, block, thread);
    case sizeof(std::uint64_t):
      return digest_units<std::uint64_t>(move, block, thread);
    case sizeof(std::uint32_t):
      return digest_units<std::uint32_t>(move, block, thread);
    case sizeof(std::uint16_t):
      return digest_units<std::uint16_t>(move, block, thread);
    default:
      return digest_units<std::uint8_t>(move, block, thread);
  }
}

/// A few elements that lie apart. They are hashed as `kWords` words that end with zeros.
struct Window {
  static constexpr std::uint32_t kWords = 4;

  std::uint64_t address;
  std::int64_t stride;
  std::uint32_t tag;    ///< Names the sum that its hash is added to.
  std::uint16_t place;  ///< Among the windows with that tag.
  std::uint8_t elements;
  std::uint8_t element_size;
};

/// A window's hash is the sum of these.
constexpr std::uint64_t hash_word(std::uint64_t word, std::uint32_t place, std::uint32_t index) {
  return mix_bits(word + (((place * Window::kWords) + index + 1) * 0x9e3779b97f4a7c15U));
}

/// The only job of its launch.
struct HashJob {
  std::uint64_t windows = 0;
  std::uint64_t sums = 0;
  std::uint32_t count = 0;
  std::uint32_t first_tag = 0;  ///< That of the first sum.
};

/// A thread takes one window.
SHARDWIRE_KERNEL_CODE void run_thread(const HashJob& job, std::uint32_t index) {
  if (index >= job.count) return;
  const std::uint64_t window = job.windows + (std::uint64_t{index} * sizeof(Window));
  const auto address = unit_at<const std::uint64_t>(window + offsetof(Window, address));
  const auto stride = unit_at<const std::int64_t>(window + offsetof(Window, stride));
  const auto tag = unit_at<const std::uint32_t>(window + offsetof(Window, tag));
  const auto place = unit_at<const std::uint16_t>(window + offsetof(Window, place));
  const std::uint32_t elements = unit_at<const std::uint8_t>(window + offsetof(Window, elements));
  const std::uint32_t size = unit_at<const std::uint8_t>(window + offsetof(Window, element_size));
  std::uint64_t hash = 0;
  for (std::uint32_t number = 0; number < Window::kWords; ++number) {
    std::uint64_t word = 0;
    for (std::uint32_t byte = 8 * number; byte < 8 * (number + 1) && byte < elements * size;
         ++byte) {
      const std::uint64_t value =
          unit_at<const std::uint8_t>(address + (byte / size * stride) + (byte % size));
      word |= value << (8 * (byte % 8));
    }
    hash += hash_word(word, place, number);
  }
  add_to_sum(job.sums + ((tag - job.first_tag) * sizeof hash), hash);
}

}  // namespace shardwire::gpu
// NOLINTEND(modernize-avoid-c-arrays)
