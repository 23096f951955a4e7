#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/bytes.hpp"
#include "core/concurrency/deadline.hpp"
#include "core/hold.hpp"
#include "core/immovable.hpp"
#include "shardwire/device.hpp"
#include "shardwire/error.hpp"
#include "shardwire/strided_copy.hpp"
#include "transport/link_model.hpp"
#include "transport/place.hpp"
#include "transport/recovery.hpp"

namespace shardwire::transport {

enum class Access : std::uint8_t {
  Destination,  ///< This process reads into it. Peers cannot reach it.
  Published,    ///< Peers read it, and nothing writes it through the transport.
  Both,         ///< Peers read it, and this process reads into it and writes from it.
  Writable,     ///< As Both, and peers write it too.
};

inline bool is_published(Access access) {
  return access != Access::Destination;
}

struct Memory {
  std::byte* data = nullptr;
  std::int64_t size = 0;  ///< More than 0.
  int fd = -1;            ///< A sealed memfd that is mapped at `data`, if there is one.
  Device device;          ///< On a GPU, the memory is one whole `gpu::Allocation`.
};

/// A transport's hold on local memory. Once it is destroyed, the transport no longer touches it.
class Registration : Immovable {
 public:
  explicit Registration(const Memory& memory) : memory_(memory) {}
  virtual ~Registration() = default;

  [[nodiscard]] const Memory& memory() const { return memory_; }
  /// What a peer's channel needs to import published memory.
  [[nodiscard]] virtual Bytes describe() const { return {}; }
  /// Whether the memory is lent: peers reach it directly, so it may be freed only once they have
  /// dropped their RemoteMemory.
  [[nodiscard]] virtual bool is_lent() const { return false; }
  /// False if only a link whose model has `gpu_kernel` can fill it.
  [[nodiscard]] virtual bool takes_any_source() const { return true; }

 private:
  Memory memory_;
};

struct RegionDescription {
  RegionId id = 0;
  std::int64_t size = 0;
  Bytes details;  ///< From the owner's `Registration::describe`.
};

/// A peer's memory, usable with the channel that imported it.
class RemoteMemory : Immovable {
 public:
  RemoteMemory(RegionId id, std::int64_t size, const LinkModel& model)
      : id_(id), size_(size), model_(model) {}
  virtual ~RemoteMemory() = default;

  [[nodiscard]] RegionId id() const { return id_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] const LinkModel& model() const { return model_; }
  /// The same, for reads into `device`, which it first prepares for. It may wait for the owner.
  virtual const LinkModel& model_into(Device /*device*/, const Deadline& /*deadline*/) {
    return model_;
  }

  /// Where it lies in this process, if a plain copy reads it. Otherwise null.
  [[nodiscard]] virtual const std::byte* mapping() const { return nullptr; }

  /// Keeps `hold` until the transport has let go of the peer's memory.
  void attach(Hold hold) { attached_ = std::move(hold); }

 private:
  RegionId id_;
  std::int64_t size_;
  LinkModel model_;
  Hold attached_;
};

/// A copy that is not empty and is in bounds at both ends. Both memories outlive the job.
struct Segment {
  const RemoteMemory* source = nullptr;
  const Registration* destination = nullptr;
  StridedCopy copy;
};

struct Outcome {
  /// PeerLost asks the caller to try again on a new channel.
  std::optional<Error> error;
  /// Set with PeerLost if the job ended only because another job failed or was cancelled.
  bool bystander = false;
  std::uint64_t operations = 0;
  /// Set with Unsupported if the link may yet carry the bytes through host memory.
  bool needs_staging = false;
  /// The ports that carried it, here and at the peer, if the transport chooses those.
  std::string nic;
  std::string peer_nic;
  /// A transport may give the job's back, so that the next job need not allocate.
  std::vector<Segment> segments;
};

inline constexpr std::int64_t kMaxMessageBytes = 512;
/// So many of a channel's may have been sent successfully before the owner's handler sees them.
inline constexpr int kMostUnhandledMessages = 64;

/// From 1 to `kMaxMessageBytes` of host memory, which outlives the job.
struct Message {
  const Registration* memory = nullptr;
  std::int64_t offset = 0;
  std::int64_t length = 0;
};

/// It does not block, and does not call the transport.
using MessageHandler = std::function<void(std::string_view)>;

struct Job {
  std::vector<Segment> segments;
  bool gather = false;  ///< Asks a link with `owner_gathers` to pack the contiguous runs.
  bool large = false;   ///< Part of a transfer that is larger than the caches.
  /// Reverses the flow: each segment's local memory goes to its peer's, and the job is done once
  /// the bytes have landed there. Only for a link whose model is `writable`.
  bool write = false;
  /// The caller polls the channel until the job ends, or else calls `stop_polling`. So no other
  /// thread need wake for it.
  bool polled = false;
  /// Goes to the owner's handler if the segments have all been moved, and after that. Messages
  /// arrive in the order of their jobs. Only for a channel that `takes_messages`. If the job fails,
  /// the owner has not got the message, unless the error is PeerLost.
  std::optional<Message> message;
  /// Called exactly once, from any thread, even within `read`, when nothing can write to the
  /// destinations any more. It does not block, and does not call the channel.
  std::function<void(Outcome)> done;
};

using JobId = std::uint64_t;

/// The reading end of a link to one peer. Any thread may call it. Its owner destroys it only when
/// no job is in progress, and never from a job's `done`.
class Channel : Immovable {
 public:
  virtual ~Channel() = default;

  /// One result for each region, in order.
  virtual std::vector<std::shared_ptr<RemoteMemory>> import(
      std::span<const RegionDescription> regions, const Deadline& deadline) = 0;
  /// Starts the job. Failures go to its `done`.
  virtual JobId read(Job job) = 0;
  /// Ends, on this thread, the jobs that are complete.
  virtual void poll() {}
  /// Leaves the jobs that were started as `polled` to end like any others.
  virtual void stop_polling() {}
  /// The answer never changes.
  [[nodiscard]] virtual bool takes_messages() const { return false; }
  /// Makes the job end soon, whatever the peer does. Does nothing if it has ended.
  virtual void cancel(JobId job) = 0;
  /// Once false it stays so, and the caller connects anew.
  [[nodiscard]] virtual bool healthy() const = 0;

  /// For a channel that can break with requests still queued at the owner. Before it ends their
  /// jobs or turns unhealthy it calls `hang_up`, which sends the owner an empty offer.
  virtual void when_broken(const std::function<void()>& /*hang_up*/) {}
  /// The control connection has ended, and so has the owner's end of this channel. Does not block.
  virtual void owner_lost() {}
};

/// Sends an offer to the peer's `Transport::accept` over the authenticated control connection, and
/// returns the answer.
using Handshake = std::function<Bytes(const Bytes& offer)>;

/// The other end of a channel.
struct Remote {
  std::string address;  ///< HOST:PORT of its control connection.
  std::string label;    ///< What errors call it.
  /// A handshake that a channel may keep, and call from a thread of its own after `connect`.
  std::function<Bytes(const Bytes& offer, const Deadline& deadline)> late_handshake;
};

struct Accepted {
  Bytes answer;
  /// The owner's end. It is dropped when the reader disconnects or replaces the channel.
  Hold state;
};

/// One way to move bytes. Any thread may call it, and it outlives all that it made.
class Transport : Immovable {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  /// Names the numeric address at which peers will reach this end, before anything is published.
  virtual void serve_on(const std::string& /*host*/) {}
  /// Zeroed host pages to publish, if this transport serves its own faster than any others.
  virtual std::shared_ptr<std::byte> allocate(std::int64_t /*size*/) { return nullptr; }
  /// Whether it reaches only this host, where it copies straight from the owner's memory.
  [[nodiscard]] virtual bool is_local() const { return false; }
  /// How many blocks `allocate` should have out at once, if the host has few to give.
  [[nodiscard]] virtual std::uint64_t most_allocations() const { return UINT64_MAX; }
  /// Whether a registration holds on to host pages, and so does not follow their addresses.
  [[nodiscard]] virtual bool pins_memory() const { return false; }
  virtual std::unique_ptr<Registration> register_memory(const Memory& memory, Access access) = 0;
  /// Null if this transport never reaches a GPU. Throws Unsupported, with the reason and the
  /// remedy, if it cannot reach this memory. Either way the memory is then staged.
  virtual std::unique_ptr<Registration> register_gpu_memory(const Memory& /*memory*/,
                                                            Access /*access*/) {
    return nullptr;
  }
  /// Throws Unsupported if this transport has no way to the peer. The handshake may be repeated,
  /// and each replaces what the one before had set up.
  virtual std::shared_ptr<Channel> connect(const Remote& remote, const Handshake& handshake,
                                           const Deadline& deadline) = 0;
  /// The owner's half of the handshake. It does not wait for the peer.
  virtual Accepted accept(ByteSpan offer) = 0;
  /// Lets the channels that it accepts from now on send messages, while the result is held. None if
  /// this transport has no messages.
  virtual std::optional<Hold> receive_messages(const MessageHandler& /*handler*/) { return {}; }
  /// Handles, on this thread, the messages that have arrived and that no other has yet.
  virtual void poll_messages() {}
};

}  // namespace shardwire::transport
