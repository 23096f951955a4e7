#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "endpoint/stream/stream.hpp"

namespace shardwire::endpoint {
namespace {

class SocketStream final : public Stream {
 public:
  explicit SocketStream(FileDescriptor socket) : socket_(std::move(socket)) {}

  bool send(Pieces& pieces, bool more) override {
    const msghdr message{.msg_iov = pieces.data(),
                         .msg_iovlen = std::min(pieces.size(), kPiecesPerCall)};
    const ssize_t sent = ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL | (more ? MSG_MORE : 0));
    if (sent < 0) note_failure();
    if (sent > 0) skip_bytes(pieces, sent);
    return sent > 0;
  }

  bool receive(Pieces& pieces) override {
    if (ahead_.empty()) return receive_from_socket(pieces);
    while (!ahead_.empty() && !pieces.empty()) {
      const std::size_t bytes = std::min(ahead_.size(), pieces.front().iov_len);
      if (bytes > 0) std::memcpy(pieces.front().iov_base, ahead_.data(), bytes);
      ahead_ = ahead_.subspan(bytes);
      skip_bytes(pieces, bytes);
    }
    return true;
  }

  void finish() override {
    show_order_to_sanitizer();
    ::shutdown(socket_.get(), SHUT_WR);
  }

  PeerState peer_state() override {
    pollfd entry{.fd = socket_.get(), .events = POLLRDHUP};
    if (::poll(&entry, 1, 0) != 1) return PeerState::Open;
    peer_has_finished_ = true;
    return entry.revents == POLLRDHUP ? PeerState::Finished : PeerState::Lost;
  }

  [[nodiscard]] bool ended_in_order() const override { return errno_ == 0; }

  std::optional<pollfd> before_sleep(bool to_receive, bool to_send) override {
    if (to_receive && !ahead_.empty()) return std::nullopt;
    const int events =
        (peer_has_finished_ ? 0 : POLLRDHUP) | (to_receive ? POLLIN : 0) | (to_send ? POLLOUT : 0);
    return pollfd{.fd = socket_.get(), .events = static_cast<short>(events)};
  }

 private:
  static constexpr std::size_t kPiecesPerCall = 255;

  /// Reads ahead, so that a small message takes one call however many parts it has.
  bool receive_from_socket(Pieces& pieces) {
    const Pieces some = pieces.first(std::min(pieces.size(), kPiecesPerCall));
    std::size_t wanted = 0;
    for (const iovec& piece : some) wanted += piece.iov_len;
    *std::ranges::copy(some, call_.begin()).out = {buffer_.data(), buffer_.size()};
    msghdr message{.msg_iov = call_.data(), .msg_iovlen = some.size() + 1};
    const ssize_t received = ::recvmsg(socket_.get(), &message, 0);
    if (received < 0 && !note_failure()) return false;
    if (received <= 0) {
      show_order_to_sanitizer();
      throw Error(ErrorCode::PeerLost,
                  errno_ == 0 ? "it closed the connection" : errno_text(errno_));
    }
    const std::size_t in_place = std::min<std::size_t>(received, wanted);
    skip_bytes(pieces, in_place);
    ahead_ = std::span(buffer_).first(received - in_place);
    return true;
  }

  /// A socket gives its error only once, and `receive` is the one to report it.
  bool note_failure() {
    if (errno == EAGAIN || errno == EINTR) return false;
    if (errno_ == 0) errno_ = errno;
    return true;
  }

  FileDescriptor socket_;
  int errno_ = 0;
  bool peer_has_finished_ = false;
  std::array<iovec, kPiecesPerCall + 1> call_{};
  std::array<std::byte, 20 * kKiB> buffer_{};
  std::span<std::byte> ahead_;  ///< What is left in the buffer.
};

}  // namespace

std::unique_ptr<Stream> socket_stream(FileDescriptor socket) {
  return std::make_unique<SocketStream>(std::move(socket));
}

}  // namespace shardwire::endpoint
