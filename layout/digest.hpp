#pragma once

#include <cstdint>

#include "core/random.hpp"

// The digest is the sum of the destination's aligned 32-bit words, each times a weight for its
// index. A word is the sum of its shifted bytes, so a cut may fall anywhere. A weight is the
// product of one for the block and one for the place in it, which lets the inner loop vectorise.
// Both are odd, so that no change to a single word can cancel out.
namespace shardwire::layout {

inline constexpr std::uint64_t kDigestWordBytes = sizeof(std::uint32_t);
inline constexpr std::uint64_t kDigestBlockWords = 1024;
inline constexpr std::uint64_t kDigestBlockBytes = kDigestBlockWords * kDigestWordBytes;

constexpr std::uint32_t word_weight(std::uint64_t word_in_block) {
  return static_cast<std::uint32_t>(mix_bits(~word_in_block)) | 1U;
}

constexpr std::uint64_t block_weight(std::uint64_t block) {
  return mix_bits(block + 1) | 1U;
}

}  // namespace shardwire::layout
