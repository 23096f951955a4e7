#pragma once

#include <cstdint>
#include <span>

namespace shardwire {

/// From the kernel's generator, so fit for secrets.
void fill_random(std::span<std::uint8_t> bytes);

/// Never 0, and in practice never repeated by any process.
std::uint64_t random_id();

/// SplitMix64's finaliser: spreads every input bit over the result.
constexpr std::uint64_t mix_bits(std::uint64_t value) {
  value = (value ^ (value >> 30U)) * 0xbf58476d1ce4e5b9U;
  value = (value ^ (value >> 27U)) * 0x94d049bb133111ebU;
  return value ^ (value >> 31U);
}

/// Folds `bytes` into `sum`. Each step is a bijection, so a change to one byte always shows.
template <class Range>
constexpr std::uint64_t mix_bytes(std::uint64_t sum, const Range& bytes) {
  for (const auto byte : bytes) sum = mix_bits(sum + static_cast<std::uint8_t>(byte));
  return sum;
}

}  // namespace shardwire
