#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "endpoint/region_core.hpp"
#include "endpoint/stream/protocol.hpp"

namespace shardwire::endpoint {

/// A post of up to these sizes allocates nothing. A larger one leaves its slot with more room.
inline constexpr std::size_t kReservedBlocks = 1024;
inline constexpr std::size_t kReservedNotificationBytes = 256;

/// What a queue was prepared with.
struct QueueRegions {
  struct Local {
    std::shared_ptr<RegionCore> core;
    Window window;
    Device user;  ///< The GPU that holds the memory or has pinned it, if any.

    /// Only for a region that is not empty.
    [[nodiscard]] std::byte* data() const { return window.memory->data() + window.offset; }
  };

  datapath::PeerAddress peer;
  std::vector<Local> local;
  Remotes remote;
};

/// Checked blocks, none of which is empty.
struct Post {
  struct LocalPlace {
    std::size_t region = 0;
    std::int64_t offset = 0;
  };

  bool writes = false;
  std::vector<LocalPlace> local;
  std::vector<RemoteRange> remote;
  std::int64_t bytes = 0;
  bool notifies = false;
  std::string notification;
  CudaStreams streams;
  Clock::time_point posted_at;
  bool is_metered = false;  ///< A batch has carried it, and so counted it.
  bool is_direct = false;   ///< On a stream: its data goes from process to process instead.
  bool has_landed = false;  ///< On a stream: a read may have written to local memory.
  std::optional<Error> error;
};

/// A queue's posts by their numbers, in slots that are used again. Posts are added, end, and have
/// their completions taken in one order.
class Posts {
 public:
  Posts(EndpointCore& endpoint, const QueueOptions& options);

  /// Checks the blocks, and puts them in the slot of the next post, which it does not yet add.
  Post& draft(const QueueRegions& regions, const Blocks& blocks, bool writes);
  std::uint64_t add();
  /// Ends the oldest post in progress.
  void end(std::optional<Error> error);
  std::size_t take(std::span<Completion> completions);

  [[nodiscard]] std::size_t depth() const { return slots_.size(); }
  [[nodiscard]] std::size_t slot_of(std::uint64_t number) const {
    return (number - in_first_slot_) % slots_.size();
  }
  Post& operator[](std::uint64_t number) { return slots_[slot_of(number)]; }
  /// Those in progress have the numbers from `oldest` up to, but not including, `next`.
  [[nodiscard]] std::uint64_t oldest() const { return oldest_; }
  [[nodiscard]] std::uint64_t next() const { return next_; }
  [[nodiscard]] bool any_in_progress() const { return oldest_ != next_; }
  [[nodiscard]] bool any_to_take() const { return untaken_ != oldest_; }
  /// When the oldest post in progress times out.
  [[nodiscard]] Clock::time_point due() const {
    return slots_[slot_of(oldest_)].posted_at + timeout_;
  }

  /// What the metrics and errors of posts name.
  void set_way(std::string transport, std::string peer);
  [[nodiscard]] const std::string& transport() const { return transport_; }

 private:
  struct Written {
    std::uint64_t address_space = 0;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };

  void refuse_overlap(const QueueRegions& regions, const Post& post);

  EndpointCore& endpoint_;
  Clock::duration timeout_;
  std::string transport_;
  std::string peer_;
  std::vector<Post> slots_;
  std::vector<Written> written_;
  std::uint64_t in_first_slot_ = 1;
  std::uint64_t untaken_ = 1;
  std::uint64_t oldest_ = 1;
  std::uint64_t next_ = 1;
};

}  // namespace shardwire::endpoint
