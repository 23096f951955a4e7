#pragma once

#include <atomic>

#include "core/concurrency/backoff.hpp"
#include "core/concurrency/deadline.hpp"
#include "verbs/handshake/timeouts.hpp"

namespace shardwire::verbs {

/// Keeps a device or an owner from being tried for a while. The fault may pass, so it expires, but
/// each time it lasts twice as long. One thread at a time may renew it, and any may look.
class Refusal {
 public:
  /// True also for any time before it began. So a job that asks as of its own start tries each
  /// device only once, however long the others take.
  [[nodiscard]] bool holds_at(Clock::time_point when) const { return when < until_.load(); }

  /// Does nothing while it holds. `scale` lengthens it.
  void renew(double scale = 1) {
    const Clock::time_point now = Clock::now();
    if (!holds_at(now)) until_ = now + checked_duration(scale * pauses_.next(), "a pause");
  }
  void lift() { until_ = Clock::time_point::min(); }

 private:
  static constexpr int kMostGrowth = 64;

  std::atomic<Clock::time_point> until_{Clock::time_point::min()};
  Backoff pauses_{timeouts().first_refusal, kMostGrowth* timeouts().first_refusal};
};

}  // namespace shardwire::verbs
