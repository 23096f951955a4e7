#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <stop_token>
#include <string_view>

#include "core/immovable.hpp"
#include "shardwire/options.hpp"

namespace shardwire {

using Clock = std::chrono::steady_clock;

/// Refuses a negative or NaN duration; an infinite one becomes a hundred years.
Clock::duration checked_duration(Seconds duration, std::string_view name);

/// When a call must end: at a time, on a stop request, or when its thread is interrupted.
class Deadline {
 public:
  explicit Deadline(Seconds timeout, std::stop_token stop = {});

  /// The same, but ending within `limit` from now.
  [[nodiscard]] Deadline within(Seconds limit) const;
  /// The same, but with another way to stop it in place of its own.
  [[nodiscard]] Deadline stopped_by(std::stop_token stop) const;
  [[nodiscard]] Clock::duration remaining() const;
  [[nodiscard]] bool expired() const { return Clock::now() >= end_; }

  /// Throws Cancelled or Timeout, naming the `activity` ("waiting for ..."), if the call must end.
  void check(std::string_view activity) const;

  /// Waits for `ready`, and returns false if time runs out. Throws Cancelled.
  bool try_wait(std::condition_variable_any& changed, std::unique_lock<std::mutex>& lock,
                const std::function<bool()>& ready) const;
  /// The same, but throws Timeout.
  void wait(std::condition_variable_any& changed, std::unique_lock<std::mutex>& lock,
            const std::function<bool()>& ready, std::string_view activity) const;
  /// Sleeps for `duration` or until the deadline. Throws Cancelled.
  void sleep(Seconds duration) const;

  [[noreturn]] void fail_timeout(std::string_view activity) const;

 private:
  void check_cancelled() const;

  Clock::time_point end_;
  Seconds timeout_;
  std::stop_token stop_;
};

/// While it lives, waits on this thread poll `interrupted`, and throw Cancelled once it is true.
/// This is how an interpreter's Ctrl-C reaches a blocked call without a signal handler of ours.
class InterruptScope : Immovable {
 public:
  explicit InterruptScope(std::function<bool()> interrupted);
  ~InterruptScope();

 private:
  friend class Deadline;
  bool poll();

  std::function<bool()> interrupted_;
  InterruptScope* outer_;
  Clock::time_point next_poll_;
};

}  // namespace shardwire
