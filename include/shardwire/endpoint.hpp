#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/device.hpp"
#include "shardwire/error.hpp"
#include "shardwire/export.h"
#include "shardwire/handle.hpp"
#include "shardwire/metrics.hpp"
#include "shardwire/options.hpp"
#include "shardwire/report.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire {

namespace endpoint {
class BatchCore;
class EndpointCore;
class QueueCore;
class RegionCore;
struct Descriptor;
}  // namespace endpoint

inline constexpr std::int64_t kDefaultNotificationBytes = std::int64_t{16} << 20;

/// How peers reach an `Endpoint`, and how its threads wait for them.
struct EndpointOptions {
  TransportOptions transport{};
  /// HOST:PORT, where peers reach this endpoint. Port 0 picks a free one. Peers on other hosts need
  /// a routable HOST both to use its regions and to take its writes.
  std::string listen = "127.0.0.1:0";
  /// Room for notifications that have not been taken. Each counts 128 bytes more than its length.
  std::int64_t notification_bytes = kDefaultNotificationBytes;
  /// For how long a thread polls before it sleeps: one that waits in a `Queue` or for
  /// notifications, and one that serves a peer's queue. It takes a processor for that time.
  Seconds spin{0};
};

/// Whether peers may write to registered memory, and what keeps it alive.
struct RegionOptions {
  bool writable = false;  ///< Admits peers' writes.
  /// Held until the region is closed. Without it, the caller keeps the memory alive that long.
  std::shared_ptr<void> owner{};
};

/// For planning a `Batch`. The timeout is that of preparing, and each post has its own.
struct PrepareOptions {
  Method method = Method::Auto;
  Seconds timeout = kDefaultTimeout;
};

/// For one transfer of a `Batch`.
struct PostOptions {
  /// Given to the peer once all the data has landed, and never otherwise. If only its confirmation
  /// is lost or late, the transfer fails although the peer may have it.
  std::optional<std::string> notify{};
  Seconds timeout = kDefaultTimeout;
  CudaStreams streams{};  ///< Those that still use the local memory.
};

/// A peer's message, sent alone or to say that a transfer is done with the memory.
struct Notification {
  std::string sender;  ///< Its `Endpoint::address`.
  std::string message;

  bool operator==(const Notification&) const = default;
};

/// Registered memory of this process. Copies refer to one region, which a batch keeps open too.
class SHARDWIRE_API Region {
 public:
  /// Opaque bytes for a peer's `import_region`. They are of no use without the token.
  [[nodiscard]] std::string descriptor() const;
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] bool writable() const;
  [[nodiscard]] Device device() const;
  /// Closes the batches that use it. Once this returns, nothing writes to the memory and no read of
  /// it succeeds, so it may be freed.
  void close();

 private:
  friend class Endpoint;
  explicit Region(std::shared_ptr<endpoint::RegionCore> core);

  std::shared_ptr<endpoint::RegionCore> core_;
};

/// A peer's region, as its descriptor tells of it. It holds no resource.
class SHARDWIRE_API RemoteRegion {
 public:
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] bool writable() const;
  /// Its owner's `Endpoint::address`.
  [[nodiscard]] std::string address() const;

 private:
  friend class Endpoint;
  explicit RemoteRegion(std::shared_ptr<const endpoint::Descriptor> descriptor);

  std::shared_ptr<const endpoint::Descriptor> descriptor_;
};

/// Copies between two regions. Their source is `remote` in a read, and `local` in a write.
struct RegionCopies {
  Region local;
  RemoteRegion remote;
  std::vector<StridedCopy> copies{};
};

/// Transfers with one peer, checked and planned once. Copies refer to one batch, whose posts take
/// turns. Its bytes land in no particular order.
///
/// A write succeeds once its bytes have landed. After a failure with `partial` set, the destination
/// holds a mix of old and new bytes. It no longer changes, unless a write failed with PeerLost or
/// was cut short on a NIC: only closing the region rules out late bytes then.
class SHARDWIRE_API Batch {
 public:
  /// Starts the transfer in the background. Destroying the handle cancels it.
  [[nodiscard]] Handle<Report> post(PostOptions options = {});
  /// Like `post().wait()`, but on this thread, which saves two wake-ups.
  Report run(const PostOptions& options = {});
  /// Cancels its transfers and waits for them.
  void close();

 private:
  friend class Endpoint;
  explicit Batch(std::shared_ptr<endpoint::BatchCore> core);

  std::shared_ptr<endpoint::BatchCore> core_;
};

inline constexpr std::size_t kDefaultQueueDepth = 64;

/// The limits of a `Queue`, which hold for all its posts.
struct QueueOptions {
  std::size_t depth =
      kDefaultQueueDepth;             ///< The most posts whose completions are yet to be taken.
  Seconds timeout = kDefaultTimeout;  ///< Of connecting, and of each post.
};

/// The blocks of one post, in bytes. A post copies the lists. Each of the last three has an entry
/// for each block, or one entry for all.
struct Blocks {
  std::span<const std::int64_t> local_offsets{};
  std::span<const std::int64_t> remote_offsets{};
  std::span<const std::int64_t> lengths{};
  /// Indices into the queue's lists of regions. With none, all blocks are in the first.
  std::span<const std::int64_t> local_regions{};
  std::span<const std::int64_t> remote_regions{};
};

/// How one post of a `Queue` has ended.
struct Completion {
  std::uint64_t post = 0;        ///< What `read` or `write` returned.
  std::optional<Error> error{};  ///< None if it succeeded.
};

/// Moves a new list of blocks with each post, between regions that were prepared once. Copies refer
/// to one queue. One thread at a time posts and polls, and any may cancel or close.
///
/// A post needs `poll` or `wait` to get on. Completions and notifications come in the order of
/// their posts. A post that times out cancels those behind it. Failures leave memory as those of a
/// `Batch` do, but a read that fails with `partial` may leave any bytes.
class SHARDWIRE_API Queue {
 public:
  /// These return the post's number, which counts from 1. They throw, and post nothing, if a block
  /// is out of bounds, destinations overlap, or the queue is full. A lost peer may show here or in
  /// the completion. No blocks make a notification alone. `streams` still use the local memory.
  std::uint64_t read(const Blocks& blocks, std::optional<std::string_view> notify = {},
                     const CudaStreams& streams = {});
  std::uint64_t write(const Blocks& blocks, std::optional<std::string_view> notify = {},
                      const CudaStreams& streams = {});

  /// Moves what it can, fills the start of `completions`, and returns how many that is. If posts
  /// are in progress and none has ended, it waits up to `timeout`.
  std::size_t poll(std::span<Completion> completions, Seconds timeout = Seconds{0});
  /// Takes completions until no post is left. Throws the error of the first that has one.
  void wait();
  /// For poll or epoll: readable when `poll` has work to do. Neither read nor close it.
  [[nodiscard]] int fd();
  /// Ends all posts in progress, and waits for that. Their completions are then ready.
  void cancel();
  /// The one that reaches the peer.
  [[nodiscard]] std::string transport() const;
  /// Cancels its posts, whose completions can still be taken.
  void close();

 private:
  friend class Endpoint;
  explicit Queue(std::shared_ptr<endpoint::QueueCore> core);

  std::shared_ptr<endpoint::QueueCore> core_;
};

/// The data path alone, with no registry, keys or versions. Copies refer to one endpoint, which its
/// regions and batches keep open too.
class SHARDWIRE_API Endpoint {
 public:
  explicit Endpoint(const EndpointOptions& options = {});

  /// Memory of the host or a GPU. Peers that get its descriptor may read it.
  Region register_memory(void* data, std::int64_t size, const RegionOptions& options = {});
  /// The same, for memory that is only ever a source.
  Region register_memory(const void* data, std::int64_t size, const RegionOptions& options = {});
  /// Refuses a damaged descriptor. It does not contact the peer, so a stale one fails later.
  [[nodiscard]] RemoteRegion import_region(std::string_view descriptor) const;

  /// These check rights and bounds, and connect. All remote regions are of one peer.
  Batch prepare_read(const std::vector<RegionCopies>& copies, const PrepareOptions& options = {});
  Batch prepare_write(const std::vector<RegionCopies>& copies, const PrepareOptions& options = {});
  Batch prepare_read(const Region& local, const RemoteRegion& remote,
                     std::vector<StridedCopy> copies, const PrepareOptions& options = {});
  Batch prepare_write(const Region& local, const RemoteRegion& remote,
                      std::vector<StridedCopy> copies, const PrepareOptions& options = {});

  /// Connects. All remote regions are of one peer. Closing a local region closes the queue.
  Queue prepare_queue(const std::vector<Region>& local, const std::vector<RemoteRegion>& remote,
                      const QueueOptions& options = {});

  /// A notification with no transfer. Returns once it is queued at the endpoint with that address.
  void notify(const std::string& address, std::string_view message,
              Seconds timeout = kDefaultTimeout);
  /// Takes the oldest notifications. If there is none it waits up to `timeout`, and may return
  /// none.
  std::vector<Notification> notifications(Seconds timeout = Seconds{0},
                                          std::size_t most = SIZE_MAX);
  /// For poll or epoll: readable while a notification waits. Neither read nor close it.
  [[nodiscard]] int notification_fd() const;

  /// The HOST:PORT that peers give to `notify`.
  [[nodiscard]] std::string address() const;
  [[nodiscard]] Counters counters() const;
  [[nodiscard]] Metrics metrics(const Labels& labels = {}) const;
  /// Closes its regions and batches too.
  void close();

 private:
  Batch prepare(const std::vector<RegionCopies>& copies, bool write, const PrepareOptions& options);

  std::shared_ptr<endpoint::EndpointCore> core_;
};

}  // namespace shardwire
