#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>

#include "endpoint/assisted_write.hpp"
#include "endpoint/batch_core.hpp"
#include "endpoint/queue/carrier.hpp"
#include "endpoint/queue/post_jobs.hpp"

namespace shardwire::endpoint {
namespace {

/// An owner cannot refuse a message. So a queue sends only as many as it has seen room for, and no
/// more than this, since others may fill that room meanwhile.
constexpr std::int64_t kMostMessageCredit = 1024;

/// `start` hands work to another thread, which reports to `tally`.
template <class Start>
void expect_report(Tally& tally, const Start& start) {
  tally.expect_one();
  try {
    start();
  } catch (...) {
    tally.report(current_error());
  }
}

class ChannelCarrier final : public Carrier {
 public:
  ChannelCarrier(QueueParts& queue, transport::Transport* one_sided)
      : queue_(queue), posts_(queue.posts), moving_(posts_.next()) {
    while (slots_.size() < posts_.depth()) slots_.emplace_back(queue, one_sided);
  }

  void start() override {
    const std::uint64_t number = posts_.next() - 1;
    Slot& added = slot(number);
    added.calls->stopped = added.touched = added.may_send = added.has_notified = false;
    try {
      if (stopping_) throw cancelled_post_error(false);
      start_moving(number, posts_[number], added);
    } catch (...) {
      added.error = current_error();
    }
    finish_moves();
  }

  bool advance() override {
    if (posts_.any_in_progress()) slot(posts_.oldest()).jobs.poll();
    if (moving_ != posts_.oldest() && moving_ != posts_.next()) slot(moving_).jobs.poll();
    bool moved = finish_moves();
    for (; can_end_oldest(); moved = true) {
      end_oldest();
      finish_moves();
    }
    return moved;
  }

  void stop() override {
    stopping_ = posts_.any_in_progress();
    for (std::uint64_t number = moving_; number != posts_.next(); ++number) {
      slot(number).calls->stopped = true;
      slot(number).jobs.cancel();
    }
  }

  // Jobs and batches end by themselves, and until then may write.
  void abandon() override {
    for (std::uint64_t number = posts_.oldest(); number != moving_; ++number) {
      Slot& notifying = slot(number);
      notifying.jobs.cancel();
      if (notifying.calls->is_complete()) continue;
      notifying.calls = std::make_shared<Tally>(queue_.wake_up);
      notifying.error =
          make_error(ErrorCode::PeerLost, "{} does not answer; it may yet get the notification",
                     queue_.regions.peer.label());
    }
    advance();
  }

  std::optional<pollfd> before_sleep() override {
    if (posts_.any_in_progress()) slot(posts_.oldest()).jobs.stop_polling();
    if (can_end_oldest() || can_finish_move()) return std::nullopt;
    return pollfd{.fd = -1};
  }

 private:
  struct Slot {
    Slot(QueueParts& queue, transport::Transport* one_sided)
        : jobs(queue, one_sided), calls(std::make_shared<Tally>(queue.wake_up)) {}

    [[nodiscard]] bool is_idle() const { return jobs.have_ended() && calls->is_complete(); }
    void take_errors() {
      for (const std::optional<Error>& found : {jobs.take_error(), calls->take_error()}) {
        if (!error) error = found;
      }
    }

    PostJobs jobs;
    /// Of a batch, and then of a notification over TCP, whose answer may outlive the carrier.
    std::shared_ptr<Tally> calls;
    std::optional<Error> error;
    bool touched = false;
    bool may_send = false;  ///< The channel could carry its notification as a message.
    bool has_notified = false;
    std::int64_t spent = 0;            ///< The credit that its notification has taken.
    std::int64_t settled_at_read = 0;  ///< `settled_` when it began to read the room.
  };

  Slot& slot(std::uint64_t number) { return slots_[posts_.slot_of(number)]; }

  void start_moving(std::uint64_t number, Post& post, Slot& slot) {
    slot.may_send = post.notifies && slot.jobs.prepare_message(post);
    if (post.bytes == 0) return;
    if (!slot.jobs.prepare_blocks(post)) {
      start_batch(post, slot);
      return;
    }
    // Posts that overlap want the bandwidth of all NICs, and one by itself the least delay.
    const bool is_quick = number == posts_.oldest() && slot.jobs.is_small(post);
    slot.has_notified = is_quick && slot.may_send && !is_short_of_credit();
    if (slot.has_notified) spend_credit(number, true);
    slot.touched = true;
    slot.jobs.start_blocks(post, slot.has_notified, is_quick);
  }

  void start_batch(Post& post, const Slot& slot) {
    std::set<Device> gpus;
    for (const Post::LocalPlace& place : post.local) {
      if (const Device user = queue_.regions.local[place.region].user; user.is_gpu()) {
        gpus.insert(user);
      }
    }
    // On the caller's thread, so that the post does not wait for work that is launched after it.
    const gpu::Events launched = gpu::record_events(gpus, post.streams);
    expect_report(*slot.calls, [&] {
      batches_.submit([this, &post, launched, tally = slot.calls] {
        std::optional<Error> error;
        try {
          if (tally->stopped) throw cancelled_post_error(false);
          const InterruptScope until_stopped([&] { return tally->stopped.load(); });
          run_batch(post, launched);
        } catch (...) {
          error = current_error();
        }
        tally->report(error);
      });
    });
  }

  void run_batch(Post& post, const gpu::Events& launched) const {
    std::map<std::pair<std::size_t, std::uint64_t>, std::vector<StridedCopy>> by_regions;
    for (std::size_t i = 0; i < post.local.size(); ++i) {
      StridedCopy copy{post.remote[i].offset, post.local[i].offset, post.remote[i].length};
      if (post.writes) std::swap(copy.source_offset, copy.destination_offset);
      by_regions[{post.local[i].region, post.remote[i].region}].push_back(std::move(copy));
    }
    std::vector<BatchCore::Entry> entries;
    entries.reserve(by_regions.size());
    for (const auto& [pair, copies] : by_regions) {
      entries.push_back(
          {queue_.regions.local[pair.first].core, queue_.regions.remote[pair.second], copies});
    }
    BatchCore batch(queue_.endpoint, entries, post.writes, {.timeout = queue_.timeout});
    post.is_metered = true;
    batch.run({.timeout = queue_.timeout, .streams = post.streams}, launched);
  }

  [[nodiscard]] bool is_short_of_credit() const {
    return granted_ - spent_ <= kMostMessageCredit / 2;
  }
  [[nodiscard]] bool would_send(const Slot& slot) const {
    return slot.may_send && granted_ > spent_;
  }

  /// Messages and TCP each keep their own order, so a change from one to the other waits.
  bool can_finish_move() {
    if (moving_ == posts_.next() || !slot(moving_).is_idle()) return false;
    return !posts_[moving_].notifies || slot(moving_).has_notified ||
           last_notifier_.number < posts_.oldest() ||
           last_notifier_.sent_message == would_send(slot(moving_));
  }

  /// Takes the outcomes of the posts whose data has stopped moving, and sends their notifications.
  bool finish_moves() {
    const std::uint64_t first = moving_;
    for (; can_finish_move(); ++moving_) {
      const Post& post = posts_[moving_];
      Slot& moved = slot(moving_);
      moved.take_errors();
      moved.touched = moved.touched || (!moved.error && post.bytes > 0);
      if (moved.error || !post.notifies || moved.has_notified) continue;
      if (stopping_) {
        moved.error = cancelled_post_error(false);
      } else {
        notify(post, moved);
      }
    }
    return moving_ != first;
  }

  void notify(const Post& post, Slot& slot) {
    spend_credit(moving_, would_send(slot));
    if (last_notifier_.sent_message) {
      slot.jobs.start_message(post);
    } else {
      expect_report(*slot.calls, [&] {
        start_notification(queue_.endpoint->data_path, queue_.regions.peer, post.notification,
                           [tally = slot.calls](const auto& error) { tally->report(error); });
      });
    }
    if (!slot.may_send || !is_short_of_credit()) return;
    slot.settled_at_read = settled_;
    slot.jobs.start_reading_room();
  }

  void spend_credit(std::uint64_t number, bool as_message) {
    last_notifier_ = {number, as_message};
    slot(number).spent =
        1 + (std::ssize(posts_[number].notification) / transport::kMaxMessageBytes);
    spent_ += slot(number).spent;
  }

  bool can_end_oldest() { return posts_.oldest() != moving_ && slot(posts_.oldest()).is_idle(); }

  void end_oldest() {
    Slot& oldest = slot(posts_.oldest());
    oldest.take_errors();
    if (const auto room = oldest.jobs.take_room()) {
      const std::int64_t fitting =
          (*room / kMostRoomForMessage) - transport::kMostUnhandledMessages;
      granted_ = oldest.settled_at_read + std::min(fitting, kMostMessageCredit);
    }
    settled_ += std::exchange(oldest.spent, 0);
    oldest.jobs.release();
    std::optional<Error> error = std::exchange(oldest.error, std::nullopt);
    if (error) error = Error(error->code(), error->what(), error->partial() || oldest.touched);
    posts_.end(std::move(error));
    stopping_ = stopping_ && posts_.any_in_progress();
  }

  QueueParts& queue_;
  Posts& posts_;
  std::deque<Slot> slots_;
  std::uint64_t moving_;  ///< The first post whose data may still move. Those before it notify.
  bool stopping_ = false;
  // Totals of credit, in messages: what there was room for, what all notifications have taken, and
  // what those of ended posts have.
  std::int64_t granted_ = 0;
  std::int64_t spent_ = 0;
  std::int64_t settled_ = 0;
  struct {
    std::uint64_t number = 0;
    bool sent_message = false;
  } last_notifier_;
  ThreadPool batches_{"shardwire-post", 8};
};

}  // namespace

std::unique_ptr<Carrier> carry_on_channel(QueueParts& queue, transport::Transport* one_sided) {
  return std::make_unique<ChannelCarrier>(queue, one_sided);
}

}  // namespace shardwire::endpoint
