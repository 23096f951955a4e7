#pragma once

#include <cstdint>
#include <span>

#include <infiniband/verbs.h>

#include "layout/run_cursor.hpp"
#include "transport/transport.hpp"
#include "verbs/chunks.hpp"

namespace shardwire::verbs {

/// Which keys the READs of one queue pair use, and how long each may be.
struct ReadRules {
  std::uint32_t local_device = 0;
  std::uint32_t remote_device = 0;
  std::int64_t max_message = 0;
};

/// Turns segments into READs, one at a time and without allocating.
class Unroller {
 public:
  /// There is at least one segment, and they outlive the unroller.
  Unroller(std::span<const transport::Segment> segments, const ReadRules& rules);

  [[nodiscard]] bool done() const { return segments_.empty(); }
  /// Fills in the next READ: as many runs as follow each other at the source and fit `entries`.
  /// Returns its length.
  std::int64_t next(ibv_send_wr& request, std::span<ibv_sge> entries);

 private:
  void find_keys();
  void next_segment();

  std::span<const transport::Segment> segments_;
  ReadRules rules_;
  layout::RunCursor cursor_;
  std::span<const Chunk> source_;
  std::span<const Chunk> destination_;
};

}  // namespace shardwire::verbs
