#include "endpoint/served_queue.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <deque>
#include <utility>
#include <vector>

#include "core/checked.hpp"
#include "endpoint/stream/block_reader.hpp"
#include "endpoint/stream/protocol.hpp"
#include "endpoint/stream/spinner.hpp"
#include "transport/process_memory.hpp"

namespace shardwire::endpoint {
namespace {

/// Closing a region waits for its window here. So every wait for the peer also listens for that,
/// and no step touches a region's memory without having looked.
class ServedQueue : Immovable {
 public:
  ServedQueue(Stream& stream, pid_t sender, const messages::OpenQueueT& request,
              WriteServer& write_server, Clock::duration spin, const std::stop_token& closing)
      : stream_(stream),
        request_(request),
        sender_(sender, request.nonce_address, request.nonce),
        sender_memory_(sender),
        notifications_(write_server.notifications()),
        spinner_(spin),
        closing_(closing) {
    const auto tell = [this] {
      something_closes_ = true;
      wake_.set();
    };
    followed_.emplace_back(closing, tell);
    for (const std::uint64_t id : request.regions) {
      const auto& window = windows_.emplace_back(write_server.find_window(id));
      if (window) followed_.emplace_back(window->closing, tell);
    }
  }

  void answer_next_post() {
    receive_request();
    std::optional<Error> error;
    try {
      find_blocks();
    } catch (const Error& refusal) {
      error = refusal;
    }
    if (header_.direct != 0) {
      if (header_.writes != 0 && !error) error = copy_from_sender();
    } else if (header_.writes != 0) {
      if (error) {
        move_filler(bytes_, true);
      } else {
        error = move_blocks(true);
      }
    } else if (!error) {
      send_status({}, true);
      error = move_blocks(false);
    }
    if (!error && header_.notifies != 0) error = queue_notification();
    send_status(error, false);
  }

 private:
  void receive_request() {
    std::array head = {iovec{&header_, sizeof header_}};
    move_all(head, true);
    if (header_.blocks > kMaxBlocksPerPost ||
        header_.notification_bytes > kMaxPostedNotificationBytes) {
      invalid("a post is too long");
    }
    ranges_.resize(header_.blocks);
    notification_.resize(header_.notification_bytes);
    addresses_.resize(header_.direct != 0 && header_.writes != 0 ? header_.blocks : 0);
    std::array rest = {iovec{ranges_.data(), ranges_.size() * sizeof(RemoteRange)},
                       iovec{notification_.data(), notification_.size()},
                       iovec{addresses_.data(), addresses_.size() * sizeof(std::uint64_t)}};
    move_all(rest, true);
    bytes_ = 0;
    for (const RemoteRange& range : ranges_) {
      if (range.region >= windows_.size() || range.length < 0) invalid("a post is malformed");
      bytes_ = checked_add(bytes_, range.length);
    }
  }

  void find_blocks() {
    drop_closed_windows();
    blocks_.clear();
    const Window* checked = nullptr;
    for (const auto& [region, offset, length] : ranges_) {
      const std::optional<Window>& window = windows_[region];
      if (!window) throw closed_region_error(false);
      if (std::exchange(checked, &*window) != &*window) window->check(header_.writes != 0);
      if (offset < 0 || offset > window->size || length > window->size - offset) {
        invalid("{} bytes at {} lie outside a region of {}", length, offset, window->size);
      }
      if (length == 0) continue;
      if (window->memory->device().is_gpu()) invalid("a stream cannot carry GPU memory");
      blocks_.push_back(
          {window->memory->data() + window->offset + offset, static_cast<std::size_t>(length)});
    }
  }

  std::optional<Error> move_blocks(bool inward) {
    for (Pieces rest = blocks_; !rest.empty(); step(rest, inward, true)) {
      if (!a_region_has_closed()) continue;
      std::int64_t left = 0;
      for (const iovec& piece : rest) left += static_cast<std::int64_t>(piece.iov_len);
      move_filler(left, inward);
      return closed_region_error(!inward || left < bytes_);
    }
    return std::nullopt;
  }

  std::optional<Error> copy_from_sender() {
    sources_.clear();
    for (std::size_t i = 0; i < ranges_.size(); ++i) {
      const auto length = static_cast<std::size_t>(ranges_[i].length);
      if (length > 0) sources_.push_back({std::bit_cast<void*>(addresses_[i]), length});
    }
    Pieces to = blocks_;
    Pieces from = sources_;
    for (bool begun = false; !to.empty(); begun = true) {
      if (a_region_has_closed()) return closed_region_error(begun);
      if (stream_.peer_state() != PeerState::Open) {
        fail(ErrorCode::Cancelled, "the queue has stopped");
      }
      // That ends the stream, and the sender's later writes take the ring.
      if (sender_memory_.read_some(to, from) != 0) fail(ErrorCode::PeerLost, "cannot read it");
    }
    // A sender that has given up may have used its memory for something else.
    if (sender_.probe() != 0) {
      fail(ErrorCode::Cancelled, "the queue has stopped");
    }
    spinner_.note_progress();
    return std::nullopt;
  }

  /// Of those that the post uses, since the last look.
  bool a_region_has_closed() {
    drop_closed_windows();
    const auto is_closed = [this](const RemoteRange& range) { return !windows_[range.region]; };
    return std::exchange(windows_changed_, false) && std::ranges::any_of(ranges_, is_closed);
  }

  /// Keeps the stream in step when bytes have no region to go to or come from.
  void move_filler(std::int64_t bytes, bool inward) {
    std::vector<std::byte> filler(std::min(bytes, 256 * kKiB));
    for (; bytes > 0; bytes -= std::ssize(filler)) {
      std::array piece = {iovec{filler.data(), std::min<std::size_t>(bytes, filler.size())}};
      move_all(piece, inward, true);
    }
  }

  std::optional<Error> queue_notification() {
    try {
      notifications_.push({request_.sender_address, notification_});
    } catch (const Error& error) {
      return Error(error.code(), error.what(), bytes_ > 0);
    }
    return std::nullopt;
  }

  void send_status(const std::optional<Error>& error, bool more) {
    std::string text = error ? std::string(error->what()).substr(0, UINT16_MAX) : "";
    Status status{.text_bytes = static_cast<std::uint16_t>(text.size())};
    if (error) {
      status.error_code = static_cast<std::uint8_t>(error->code());
      status.partial = error->partial() ? 1 : 0;
    }
    std::array pieces = {iovec{&status, sizeof status}, iovec{text.data(), text.size()}};
    move_all(pieces, false, more);
  }

  void move_all(Pieces pieces, bool inward, bool more = false) {
    for (skip_bytes(pieces, 0); !pieces.empty(); step(pieces, inward, more)) drop_closed_windows();
  }

  /// Moves some bytes, or waits until that may be possible.
  void step(Pieces& pieces, bool inward, bool more) {
    const bool moved = inward ? stream_.receive(pieces) : stream_.send(pieces, more);
    if (!inward && !pieces.empty()) {
      // A cancel cuts a read short, but not a last status, which may tell of a notification.
      const PeerState peer = stream_.peer_state();
      if (peer == PeerState::Lost || (more && peer == PeerState::Finished)) {
        fail(ErrorCode::Cancelled, "the queue has stopped");
      }
    }
    if (moved) {
      spinner_.note_progress();
    } else {
      wait(inward);
    }
  }

  void wait(bool inward) {
    if (spinner_.spin()) return;
    const auto file = stream_.before_sleep(inward, !inward);
    if (!file) return;
    std::array files = {*file, pollfd{.fd = wake_.fd(), .events = POLLIN}};
    sleep_on(files, Clock::duration::max());
    if (files[1].revents != 0) wake_.clear();
  }

  void drop_closed_windows() {
    if (!something_closes_ || !something_closes_.exchange(false)) return;
    if (closing_.stop_requested()) fail(ErrorCode::Cancelled, "the endpoint was closed");
    for (std::optional<Window>& window : windows_) {
      if (window && window->closing.stop_requested()) window.reset();
    }
    windows_changed_ = true;
  }

  Stream& stream_;
  const messages::OpenQueueT& request_;
  transport::ProcessMemory sender_;
  BlockReader sender_memory_;
  NotificationQueue& notifications_;
  Spinner spinner_;
  std::stop_token closing_;
  std::vector<std::optional<Window>> windows_;  ///< None once closed.
  bool windows_changed_ = false;
  std::atomic<bool> something_closes_ = false;
  ReadableFlag wake_;
  std::deque<OnClose> followed_;

  PostHeader header_;
  std::vector<RemoteRange> ranges_;
  std::string notification_;
  std::int64_t bytes_ = 0;
  std::vector<iovec> blocks_;
  std::vector<std::uint64_t> addresses_;
  std::vector<iovec> sources_;
};

/// A socket that is closed with bytes unread is reset, which could lose the last answers.
void discard_input(Stream& stream) {
  std::array<std::byte, 16 * kKiB> unread{};
  for (bool moved = stream.peer_state() != PeerState::Open; moved;) {
    iovec piece{unread.data(), unread.size()};
    Pieces pieces(&piece, 1);
    moved = stream.receive(pieces);
  }
}

}  // namespace

void serve_queue(Stream& stream, pid_t sender, const messages::OpenQueueT& request,
                 WriteServer& write_server, Clock::duration spin,
                 const std::stop_token& closing) noexcept {
  attempt([&] {
    ServedQueue queue(stream, sender, request, write_server, spin, closing);
    while (true) queue.answer_next_post();
  });
  stream.finish();
  attempt([&] { discard_input(stream); });
}

}  // namespace shardwire::endpoint
