#include "tools/bench/rows.hpp"

#include <algorithm>
#include <span>

namespace shardwire::tools::bench {
namespace {

/// Unrolls all of `loops` but the innermost around the contiguous run `first`.
void add_rows(std::vector<Rows>& all, Rows first, std::span<const StridedCopy::Loop> loops,
              std::int64_t max_bytes) {
  if (loops.empty()) {
    for (std::int64_t done = 0; done < first.length; done += max_bytes) {
      all.push_back({first.volume, first.source + done, first.destination + done,
                     std::min(max_bytes, first.length - done)});
    }
    return;
  }
  const StridedCopy::Loop& loop = loops.front();
  const std::int64_t together = loops.size() == 1 ? max_bytes / first.length : 0;
  for (std::int64_t done = 0; done < loop.count; done += std::max<std::int64_t>(together, 1)) {
    Rows rows = first;
    rows.source += done * loop.source_stride;
    rows.destination += done * loop.destination_stride;
    if (together == 0) {
      add_rows(all, rows, loops.subspan(1), max_bytes);
      continue;
    }
    rows.count = std::min(together, loop.count - done);
    rows.source_stride = loop.source_stride;
    rows.destination_stride = loop.destination_stride;
    all.push_back(rows);
  }
}

}  // namespace

Reshard seen_by_reader(Reshard reshard, std::size_t reader) {
  reshard.rank = (reshard.rank + static_cast<std::int64_t>(reader)) % reshard.to.world_size();
  return reshard;
}

std::vector<Rows> cut_into_rows(const Reshard& reshard, const PartsByOwner& sources,
                                const PartsByOwner& destinations, std::int64_t max_bytes) {
  std::vector<Rows> all;
  for (std::size_t reader = 0; reader < destinations.size(); ++reader) {
    for_each_copy(seen_by_reader(reshard, reader), [&](std::size_t tensor, std::size_t volume,
                                                       const StridedCopy& copy) {
      const auto* from = static_cast<std::byte*>(sources[volume][tensor].tensor.data);
      auto* to = static_cast<std::byte*>(destinations[reader][tensor].tensor.data);
      add_rows(all,
               {volume, from + copy.source_offset, to + copy.destination_offset, copy.run_length},
               copy.loops, max_bytes);
    });
  }
  return all;
}

}  // namespace shardwire::tools::bench
