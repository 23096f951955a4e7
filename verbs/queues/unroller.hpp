#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <infiniband/verbs.h>

#include "layout/run_cursor.hpp"
#include "transport/transport.hpp"
#include "verbs/handshake/chunks.hpp"

namespace shardwire::verbs {

/// Which keys the requests of one queue pair use, and how long each may be.
struct RequestRules {
  std::uint32_t local_device = 0;
  std::uint32_t remote_device = 0;
  std::int64_t max_message = 0;
  ibv_sge sink{};
};

/// Turns a job into READs or WRITEs and then a SEND, one at a time and without allocating.
class Unroller {
 public:
  /// The job's segments outlive the unroller.
  Unroller(const transport::Job& job, const RequestRules& rules);

  [[nodiscard]] bool done() const { return segments_.empty() && !unconfirmed_ && !message_; }
  /// Fills in the next request: as many contiguous runs as follow each other at the peer and fit
  /// `entries`, whichever segments and destinations they belong to. Returns its length.
  std::int64_t next(ibv_send_wr& request, std::span<ibv_sge> entries);

 private:
  std::int64_t confirm(ibv_send_wr& request, ibv_sge& entry);
  std::int64_t send(ibv_send_wr& request, std::span<ibv_sge> entries);
  void begin_segment();

  std::span<const transport::Segment> segments_;
  bool write_;
  std::optional<transport::Message> message_;
  bool message_follows_reads_;
  RequestRules rules_;
  std::optional<layout::RunCursor> cursor_;  ///< In the first of the segments.
  std::span<const Chunk> remote_;
  std::span<const Chunk> local_;
  /// The last byte written to a region, until it has been read back.
  std::optional<Chunk> unconfirmed_;
};

}  // namespace shardwire::verbs
