// What a queue and its peer's owner send on their stream, little-endian. Requests are answered in
// order.
//
//   read:   PostHeader, RemoteRanges, notification        ->  Status, data, Status
//   write:  PostHeader, RemoteRanges, notification, data  ->  Status
//
// Between processes that can read each other's memory, a `direct` post has no data in the stream:
//
//   read:   PostHeader, RemoteRanges, notification             ->  Status
//   write:  PostHeader, RemoteRanges, notification, addresses  ->  Status
//
// The reader has copied the blocks already, and learns whether their regions were still open. The
// writer gives a 64-bit address for each block, from which the owner copies it.
//
// A Status with an error is followed by its text, and ends the answer. The owner queues the
// notification just before the last Status. To cancel, the queue finishes its stream: once the
// owner has finished too, nothing more lands, and each notification that was queued has had its
// answer.
#pragma once

#include <cstdint>

#include "core/limits.hpp"

namespace shardwire::endpoint {

inline constexpr std::size_t kMaxBlocksPerPost = 1 << 20;
inline constexpr std::size_t kMaxPostedNotificationBytes = 16 * kMiB;

struct PostHeader {
  std::uint32_t blocks = 0;
  std::uint32_t notification_bytes = 0;
  std::uint8_t writes = 0;
  std::uint8_t notifies = 0;
  std::uint16_t direct = 0;
};

struct RemoteRange {
  std::uint64_t region = 0;  ///< An index into `OpenQueue.regions`.
  std::int64_t offset = 0;
  std::int64_t length = 0;
};

/// On a channel that takes messages there is no stream. A notification is one message: this, the
/// sender's address, and the text.
struct MessageHeader {
  std::uint64_t region = 0;  ///< The id of one whose word the sender has yet to see, or 0.
  std::uint64_t sender_bytes = 0;
};

struct Status {
  std::uint8_t error_code = 0;  ///< 0 for success.
  std::uint8_t partial = 0;
  std::uint16_t text_bytes = 0;
};

}  // namespace shardwire::endpoint
