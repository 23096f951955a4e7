#pragma once

#include <functional>
#include <mutex>
#include <stop_token>

#include "core/concurrency/call.hpp"
#include "core/hold.hpp"

namespace shardwire::endpoint {

/// The cancels in progress on a queue. A post holds the queue's mutex while it waits for the peer
/// to connect, so they must stop that wait before they can take the mutex.
class Cancels : Immovable {
 public:
  /// Stops such waits, and those that begin while the result is held.
  [[nodiscard]] Hold begin() {
    std::unique_lock lock(mutex_);
    ++count_;
    stop_.request_stop();
    lock.unlock();
    return on_release([this] { end(); });
  }

  [[nodiscard]] std::stop_token token() const {
    const std::lock_guard lock(mutex_);
    return stop_.get_token();
  }

 private:
  void end() {
    const std::lock_guard lock(mutex_);
    if (--count_ == 0) stop_ = std::stop_source();
  }

  mutable std::mutex mutex_;
  int count_ = 0;
  std::stop_source stop_;
};

/// A post's wait for the peer, which ends when the queue is closed or cancelled.
class CancellableCall : Immovable {
 public:
  CancellableCall(CallTracker& calls, const Cancels& cancels, Seconds timeout)
      : call_(calls, timeout),
        on_cancel_(cancels.token(), [this] { call_.stop_source().request_stop(); }) {}

  [[nodiscard]] const Deadline& deadline() const { return call_.deadline(); }

 private:
  Call call_;
  std::stop_callback<std::function<void()>> on_cancel_;
};

}  // namespace shardwire::endpoint
