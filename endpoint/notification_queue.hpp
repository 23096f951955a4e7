#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/readable_flag.hpp"
#include "datapath/memory/arena.hpp"
#include "shardwire/endpoint.hpp"

namespace shardwire::endpoint {

/// What each notification takes beside its text, if its sender's address is no longer.
inline constexpr std::int64_t kNotificationOverheadBytes = 128;
inline constexpr std::int64_t kMostRoomForMessage =
    transport::kMaxMessageBytes + kNotificationOverheadBytes;

/// Notifications that have arrived and have not been taken.
class NotificationQueue : Immovable {
 public:
  /// `poll` has the transports hand over the messages that have reached their devices.
  NotificationQueue(std::int64_t room_bytes, Clock::duration spin, std::function<void()> poll);

  /// Keeps the number of free bytes in `word`, which may be none, for peers to read.
  void publish_room(datapath::Block word);
  [[nodiscard]] datapath::Block room_word();

  /// Throws LimitExceeded when full: the sender learns of it, and none is dropped unseen.
  void push(Notification notification);
  /// For one that came as a message, whose sender has seen room for it and already succeeded.
  void push_unchecked(Notification notification);
  /// None if time runs out.
  std::vector<Notification> take(std::size_t most, const Deadline& deadline);
  [[nodiscard]] int fd();

 private:
  // These two need the lock.
  void append(Notification notification);
  void change_room(std::int64_t bytes);

  std::function<void()> poll_;
  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<Notification> queue_;
  std::int64_t free_bytes_;
  datapath::Block room_word_;
  Clock::duration spin_;
  std::atomic<bool> is_empty_ = true;  ///< For those who spin, and must leave the mutex alone.
  ReadableFlag waiting_;
  bool fd_is_used_ = false;  ///< Until then, no notification pays for setting the flag.
};

}  // namespace shardwire::endpoint
