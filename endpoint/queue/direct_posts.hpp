#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <vector>

#include "endpoint/messages_generated.h"
#include "endpoint/queue/posts.hpp"
#include "endpoint/stream/block_reader.hpp"

namespace shardwire::endpoint {

/// The queue's half of the posts whose data passes by the rings: see stream/protocol.hpp. The end
/// that is written to always makes the copy, so no process writes to another's memory.
class DirectPosts : Immovable {
 public:
  explicit DirectPosts(const QueueRegions& regions) : regions_(regions) {}
  ~DirectPosts() { disconnect(); }

  void offer(messages::OpenQueueT& request);
  void connect(pid_t owner, messages::QueueOpenedT opened);
  /// After this, the owner counts no direct write as whole.
  void disconnect();

  /// The owner ends the stream when it cannot copy a write, perhaps from memory that the kernel
  /// cannot pin. The ring takes any.
  void stop_writing() { may_write_ = false; }

  /// False if the post had better go through the stream.
  bool begin(const Post& post);
  /// Of the blocks of the write that began last.
  iovec addresses() { return {addresses_.data(), addresses_.size() * sizeof(std::uint64_t)}; }
  [[nodiscard]] bool is_reading() const { return !unread_.empty(); }
  /// Copies part of the read that began last. If that fails, the post is no longer direct.
  void read_some(Post& post);

 private:
  bool begin_read(const Post& post);
  [[nodiscard]] std::byte* local_address(const Post::LocalPlace& place) const {
    return regions_.local[place.region].data() + place.offset;
  }

  const QueueRegions& regions_;
  std::atomic<std::uint64_t> nonce_ = 0;
  bool may_write_ = true;
  messages::QueueOpenedT opened_;
  std::optional<BlockReader> owner_;  ///< None if it cannot be read.
  std::vector<std::uint64_t> addresses_;
  std::vector<iovec> sources_;
  std::vector<iovec> destinations_;
  Pieces unread_;
  Pieces unfilled_;
};

}  // namespace shardwire::endpoint
