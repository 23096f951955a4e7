#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "core/concurrency/deadline.hpp"
#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"

namespace shardwire::endpoint {

/// What is left to send or receive. Moving bytes drops them from its start.
using Pieces = std::span<iovec>;

/// Also drops the empty pieces that follow.
void skip_bytes(Pieces& pieces, std::size_t bytes);

/// With both ends in one process, ThreadSanitizer cannot see that a ring's counters order them,
/// since they map it at different addresses, nor that a socket's shutdown does.
inline void show_order_to_sanitizer() {
#ifdef __SANITIZE_THREAD__
  static std::atomic<int> order;
  ++order;
#endif
}

enum class PeerState : std::uint8_t { Open, Finished, Lost };

/// Bytes in both directions between two processes, moved by the thread that calls. Nothing blocks
/// or allocates. One thread at a time uses each end.
class Stream : Immovable {
 public:
  virtual ~Stream() = default;

  /// These say whether any byte has moved. With `more`, the bytes may wait for the next ones.
  virtual bool send(Pieces& pieces, bool more) = 0;
  /// Throws PeerLost at the end of the stream.
  virtual bool receive(Pieces& pieces) = 0;
  /// Nothing is sent after this.
  virtual void finish() = 0;
  /// Whatever it is, some of the peer's bytes may be yet to receive.
  virtual PeerState peer_state() = 0;
  /// Once `receive` has thrown: whether that was since the peer had finished.
  [[nodiscard]] virtual bool ended_in_order() const = 0;
  /// What to sleep on until bytes can move in one of these directions. None if they can now.
  virtual std::optional<pollfd> before_sleep(bool to_receive, bool to_send) = 0;
};

std::unique_ptr<Stream> socket_stream(FileDescriptor socket);

/// Shared memory for a ring in each direction.
FileDescriptor make_rings();
/// The two ends differ in `is_owner`. `socket` wakes a peer that sleeps, and tells of its death.
std::unique_ptr<Stream> ring_stream(const FileDescriptor& rings, FileDescriptor socket,
                                    bool is_owner);

/// Returns once one of `files` is ready, or on a signal, or after `limit`.
void sleep_on(std::span<pollfd> files, Clock::duration limit);

}  // namespace shardwire::endpoint
