#pragma once

#include <sched.h>

#include <chrono>

#include "core/concurrency/deadline.hpp"
#include "shardwire/error.hpp"

namespace shardwire::endpoint {

/// Throws Cancelled if the call must end, but never Timeout.
inline void check_cancelled(const Deadline& deadline) {
  try {
    deadline.check({});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Timeout) throw;
  }
}

/// Tells a thread that has found nothing to do whether to look again or to sleep.
class Spinner {
 public:
  explicit Spinner(Clock::duration limit) : limit_(limit) {}

  void note_progress() { idle_since_ = kBusy; }

  /// False once the thread has been idle for the whole limit.
  bool spin() {
    if (limit_ == Clock::duration::zero()) return false;
    const auto now = Clock::now();
    if (idle_since_ == kBusy) idle_since_ = now;
    // The thread that it waits for may need this very processor.
    if (now - idle_since_ >= kYieldAfter) ::sched_yield();
    return now - idle_since_ < limit_;
  }

 private:
  static constexpr std::chrono::microseconds kYieldAfter{3};
  static constexpr Clock::time_point kBusy = Clock::time_point::max();

  Clock::duration limit_;
  Clock::time_point idle_since_ = kBusy;
};

}  // namespace shardwire::endpoint
