#include "endpoint/notification_queue.hpp"

#include <algorithm>
#include <utility>

#include "endpoint/stream/spinner.hpp"

namespace shardwire::endpoint {
namespace {

std::int64_t room_for(const Notification& notification) {
  constexpr std::int64_t kOverheadBytes = 128;
  return std::ssize(notification.message) +
         std::max(kOverheadBytes, std::ssize(notification.sender));
}

}  // namespace

NotificationQueue::NotificationQueue(std::int64_t room_bytes, Clock::duration spin)
    : free_bytes_(room_bytes), spin_(spin) {
  if (room_bytes < 0) invalid("notification_bytes must be 0 or more, not {}", room_bytes);
}

void NotificationQueue::push(Notification notification) {
  const std::lock_guard lock(mutex_);
  const std::int64_t room = room_for(notification);
  if (room > free_bytes_) {
    fail(ErrorCode::LimitExceeded,
         "it has no room for a notification of {} bytes beside the {} that wait; have it call "
         "notifications(), or raise its notification_bytes",
         notification.message.size(), queue_.size());
  }
  queue_.push_back(std::move(notification));
  free_bytes_ -= room;
  if (is_empty_.exchange(false) && fd_is_used_) waiting_.set();
  arrived_.notify_all();
}

std::vector<Notification> NotificationQueue::take(std::size_t most, const Deadline& deadline) {
  for (Spinner spinner(spin_); is_empty_ && !deadline.expired() && spinner.spin();) {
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
    free_bytes_ += room_for(notification);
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
