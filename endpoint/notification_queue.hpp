#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/readable_flag.hpp"
#include "shardwire/endpoint.hpp"

namespace shardwire::endpoint {

/// Notifications that have arrived and have not been taken.
class NotificationQueue : Immovable {
 public:
  NotificationQueue(std::int64_t room_bytes, Clock::duration spin);

  /// Throws LimitExceeded when full: the sender learns of it, and none is dropped unseen.
  void push(Notification notification);
  /// None if time runs out.
  std::vector<Notification> take(std::size_t most, const Deadline& deadline);
  [[nodiscard]] int fd();

 private:
  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<Notification> queue_;
  std::int64_t free_bytes_;
  Clock::duration spin_;
  std::atomic<bool> is_empty_ = true;  ///< For those who spin, and must leave the mutex alone.
  ReadableFlag waiting_;
  bool fd_is_used_ = false;  ///< Until then, no notification pays for setting the flag.
};

}  // namespace shardwire::endpoint
