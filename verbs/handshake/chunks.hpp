#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace shardwire::verbs {

/// The part of a region that one memory key (lkey or rkey) covers.
struct Chunk {
  std::int64_t offset = 0;
  std::int64_t size = 0;
  std::uint64_t address = 0;
  std::uint32_t key = 0;

  [[nodiscard]] std::int64_t end() const { return offset + size; }
};

/// A whole region on one device, in order and without gaps.
using Chunks = std::vector<Chunk>;

/// From `offset`, which must lie in the region, to the end of its chunk.
inline Chunk rest_of_chunk(std::span<const Chunk> chunks, std::int64_t offset) {
  const Chunk& chunk = *std::ranges::upper_bound(chunks, offset, {}, &Chunk::end);
  return {.offset = offset,
          .size = chunk.end() - offset,
          .address = chunk.address + (offset - chunk.offset),
          .key = chunk.key};
}

}  // namespace shardwire::verbs
