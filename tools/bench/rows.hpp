#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "shardwire/tensor.hpp"
#include "tools/synthetic/reshard.hpp"

namespace shardwire::tools::bench {

/// The parts of each reader, or of each volume.
using PartsByOwner = std::vector<std::vector<Part>>;

/// What one plain loop copies: `count` contiguous runs of `length` bytes.
struct Rows {
  std::size_t volume = 0;
  const std::byte* source = nullptr;
  std::byte* destination = nullptr;
  std::int64_t length = 0;
  std::int64_t count = 1;
  std::int64_t source_stride = 0;
  std::int64_t destination_stride = 0;
};

/// The readers take the ranks from `reshard.rank` on, and start again from 0 after the last.
Reshard seen_by_reader(Reshard reshard, std::size_t reader);

/// Loops that fill every destination, each of at most `max_bytes`.
std::vector<Rows> cut_into_rows(const Reshard& reshard, const PartsByOwner& sources,
                                const PartsByOwner& destinations, std::int64_t max_bytes);

}  // namespace shardwire::tools::bench
