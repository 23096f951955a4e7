#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/mapping.hpp"
#include "endpoint/stream/stream.hpp"

namespace shardwire::endpoint {
namespace {

constexpr std::size_t kRingBytes = 512 * kKiB;
/// Each end tells of its progress this often, so that both copy at the same time.
constexpr std::size_t kChunkBytes = 16 * kKiB;
/// Processors fetch cache lines in pairs.
constexpr std::size_t kApart = 2 * kCacheLineBytes;
/// An end that never sleeps looks this often whether its peer has died.
constexpr std::chrono::milliseconds kLifeCheckPeriod{10};

/// One direction. A new file's zeros are its first state.
struct Ring {
  alignas(kApart) std::atomic<std::uint64_t> sent;
  alignas(kApart) std::atomic<std::uint64_t> received;
  alignas(kApart) std::atomic<bool> receiver_sleeps;
  std::atomic<bool> sender_sleeps;
  std::atomic<bool> finished;
  alignas(4 * kKiB) std::array<std::byte, kRingBytes> bytes;
};
constexpr std::int64_t kRingsFileBytes = 2 * sizeof(Ring);

class RingStream final : public Stream {
 public:
  RingStream(const FileDescriptor& rings, FileDescriptor socket, bool is_owner)
      : mapping_(kRingsFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, rings.get()),
        out_(reinterpret_cast<Ring*>(mapping_.data())[is_owner ? 0 : 1]),
        in_(reinterpret_cast<Ring*>(mapping_.data())[is_owner ? 1 : 0]),
        socket_(std::move(socket)) {}

  bool send(Pieces& pieces, bool /*more*/) override {
    const std::uint64_t start = sent_;
    while (!pieces.empty() && sent_ - start < kRingBytes && room() > 0) {
      sent_ += copy(pieces, out_, sent_, room(), true);
      show_order_to_sanitizer();
      out_.sent = sent_;
      wake_if(out_.receiver_sleeps);
    }
    return sent_ != start;
  }

  bool receive(Pieces& pieces) override {
    const std::uint64_t start = received_;
    while (!pieces.empty() && received_ - start < kRingBytes && waiting() > 0) {
      show_order_to_sanitizer();
      received_ += copy(pieces, in_, received_, waiting(), false);
      if (received_ - told_received_ >= kChunkBytes) tell_received();
    }
    if (received_ != start) return true;
    if (peer_state() == PeerState::Open || waiting() > 0) return false;
    show_order_to_sanitizer();
    fail(ErrorCode::PeerLost, "it closed the connection");
  }

  void finish() override {
    show_order_to_sanitizer();
    out_.finished = true;
    wake();
  }

  PeerState peer_state() override {
    if (Clock::now() - listened_at_ >= kLifeCheckPeriod) listen();
    if (peer_is_gone_) return PeerState::Lost;
    peer_has_finished_ = in_.finished;
    return peer_has_finished_ ? PeerState::Finished : PeerState::Open;
  }

  [[nodiscard]] bool ended_in_order() const override { return in_.finished; }

  // Each end sets its flag and then reads the other's counter, or the reverse. So one of them sees
  // the other, and no wake-up is lost.
  std::optional<pollfd> before_sleep(bool to_receive, bool to_send) override {
    listen();
    in_.receiver_sleeps = to_receive;
    out_.sender_sleeps = to_send;
    const bool ends = peer_is_gone_ || (in_.finished && (to_receive || !peer_has_finished_));
    if (ends || (to_receive && waiting() > 0) || (to_send && room() > 0)) return std::nullopt;
    return pollfd{.fd = socket_.get(), .events = POLLIN};
  }

 private:
  // The peer can write anything to its counters, and no copy may leave the ring for that.
  std::size_t room() {
    if (sent_ - peer_received_ > kRingBytes - kChunkBytes) peer_received_ = out_.received;
    return kRingBytes - std::min(sent_ - peer_received_, kRingBytes);
  }

  std::size_t waiting() {
    if (peer_sent_ == received_) peer_sent_ = in_.sent;
    return std::min(peer_sent_ - received_, kRingBytes);
  }

  static std::size_t copy(Pieces& pieces, Ring& ring, std::uint64_t position, std::size_t most,
                          bool into_ring) {
    const std::size_t offset = position % kRingBytes;
    most = std::min({most, kChunkBytes, kRingBytes - offset});
    std::size_t done = 0;
    for (skip_bytes(pieces, 0); done < most && !pieces.empty();) {
      const std::size_t bytes = std::min(most - done, pieces.front().iov_len);
      void* shared = &ring.bytes[offset + done];
      void* own = pieces.front().iov_base;
      std::memcpy(into_ring ? shared : own, into_ring ? own : shared, bytes);
      skip_bytes(pieces, bytes);
      done += bytes;
    }
    return done;
  }

  void tell_received() {
    in_.received = told_received_ = received_;
    // Waking the sender for each chunk would cost more than the copies.
    if (in_.sender_sleeps && in_.sent - received_ <= kRingBytes / 2) wake_if(in_.sender_sleeps);
  }

  void wake_if(std::atomic<bool>& sleeps) {
    if (sleeps && sleeps.exchange(false)) wake();
  }

  void wake() { ::send(socket_.get(), "", 1, MSG_NOSIGNAL); }

  /// Takes the wake-ups that have come, and finds out whether the peer is still there.
  void listen() {
    std::array<char, 64> wake_ups{};
    const ssize_t count = ::recv(socket_.get(), wake_ups.data(), wake_ups.size(), 0);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) peer_is_gone_ = true;
    listened_at_ = Clock::now();
  }

  Mapping mapping_;
  Ring& out_;
  Ring& in_;
  FileDescriptor socket_;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t told_received_ = 0;
  // As last seen: reading the peer's counters takes their cache lines from it.
  std::uint64_t peer_sent_ = 0;
  std::uint64_t peer_received_ = 0;
  Clock::time_point listened_at_;
  bool peer_has_finished_ = false;  ///< As `peer_state` last said.
  bool peer_is_gone_ = false;
};

}  // namespace

FileDescriptor make_rings() {
  FileDescriptor file(::memfd_create("shardwire-rings", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), kRingsFileBytes) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    fail_system("create shared memory");
  }
  return file;
}

std::unique_ptr<Stream> ring_stream(const FileDescriptor& rings, FileDescriptor socket,
                                    bool is_owner) {
  struct stat status{};
  const int seals = ::fcntl(rings.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(rings.get(), &status) != 0 ||
      status.st_size != kRingsFileBytes) {
    fail(ErrorCode::Unsupported, "the peer's rings are not sealed at {} bytes", kRingsFileBytes);
  }
  return std::make_unique<RingStream>(rings, std::move(socket), is_owner);
}

}  // namespace shardwire::endpoint
