#include "endpoint/notification_queue.hpp"

#include <algorithm>
#include <utility>

#include "datapath/memory/generation.hpp"
#include "endpoint/stream/spinner.hpp"

namespace shardwire::endpoint {
namespace {

std::int64_t room_for(const Notification& notification) {
  return std::ssize(notification.message) +
         std::max(kNotificationOverheadBytes, std::ssize(notification.sender));
}

}  // namespace

NotificationQueue::NotificationQueue(std::int64_t room_bytes, Clock::duration spin,
                                     std::function<void()> poll)
    : poll_(std::move(poll)), free_bytes_(room_bytes), spin_(spin) {
  if (room_bytes < 0) invalid("notification_bytes must be 0 or more, not {}", room_bytes);
}

void NotificationQueue::publish_room(datapath::Block word) {
  // The old word is dropped outside the lock, since that may wait for peers.
  const std::lock_guard lock(mutex_);
  std::swap(room_word_, word);
  change_room(0);
}

datapath::Block NotificationQueue::room_word() {
  const std::lock_guard lock(mutex_);
  return room_word_;
}

void NotificationQueue::change_room(std::int64_t bytes) {
  free_bytes_ += bytes;
  if (room_word_.region) datapath::set_generation(room_word_.data(), free_bytes_);
}

void NotificationQueue::push(Notification notification) {
  poll_();  // Its sender's earlier messages go first.
  const std::lock_guard lock(mutex_);
  if (room_for(notification) > free_bytes_) {
    fail(ErrorCode::LimitExceeded,
         "it has no room for a notification of {} bytes beside the {} that wait; have it call "
         "notifications(), or raise its notification_bytes",
         notification.message.size(), queue_.size());
  }
  append(std::move(notification));
}

void NotificationQueue::push_unchecked(Notification notification) {
  const std::lock_guard lock(mutex_);
  append(std::move(notification));
}

void NotificationQueue::append(Notification notification) {
  change_room(-room_for(queue_.emplace_back(std::move(notification))));
  if (is_empty_.exchange(false) && fd_is_used_) waiting_.set();
  arrived_.notify_all();
}

std::vector<Notification> NotificationQueue::take(std::size_t most, const Deadline& deadline) {
  poll_();
  for (Spinner spinner(spin_); is_empty_ && !deadline.expired() && spinner.spin(); poll_()) {
    check_cancelled(deadline);
  }
  std::unique_lock lock(mutex_);
  // A wait that is already over would still cost a poller the timer's slack.
  if (queue_.empty() && deadline.expired()) return {};
  if (!deadline.try_wait(arrived_, lock, [this] { return !queue_.empty(); })) return {};
  std::vector<Notification> taken(std::min(most, queue_.size()));
  for (Notification& notification : taken) {
    notification = std::move(queue_.front());
    queue_.pop_front();
    change_room(room_for(notification));
  }
  is_empty_ = queue_.empty();
  if (is_empty_ && fd_is_used_) waiting_.clear();
  return taken;
}

int NotificationQueue::fd() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(fd_is_used_, true) && !is_empty_) waiting_.set();
  return waiting_.fd();
}

}  // namespace shardwire::endpoint
