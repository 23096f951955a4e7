#include "core/concurrency/deadline.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/fail.hpp"

namespace shardwire {
namespace {

constexpr std::chrono::milliseconds kInterruptPollPeriod{50};

InterruptScope*& innermost_scope() {
  thread_local InterruptScope* scope = nullptr;
  return scope;
}

}  // namespace

Clock::duration checked_duration(Seconds duration, std::string_view name) {
  if (std::isnan(duration.count()) || duration.count() < 0) {
    invalid("{} must be zero or more seconds, not {}", name, duration.count());
  }
  constexpr Seconds kForever = std::chrono::years(100);
  return std::chrono::duration_cast<Clock::duration>(std::min(duration, kForever));
}

Deadline::Deadline(Seconds timeout, std::stop_token stop)
    : end_(Clock::now() + checked_duration(timeout, "timeout")),
      timeout_(timeout),
      stop_(std::move(stop)) {}

Deadline Deadline::within(Seconds limit) const {
  const Deadline sooner(limit, stop_);
  return sooner.end_ < end_ ? sooner : *this;
}

Deadline Deadline::stopped_by(std::stop_token stop) const {
  Deadline other = *this;
  other.stop_ = std::move(stop);
  return other;
}

Clock::duration Deadline::remaining() const {
  return std::max(end_ - Clock::now(), Clock::duration::zero());
}

void Deadline::check_cancelled() const {
  if (stop_.stop_requested()) fail(ErrorCode::Cancelled, "the call was cancelled");
  InterruptScope* scope = innermost_scope();
  if (scope != nullptr && scope->poll()) fail(ErrorCode::Cancelled, "the call was interrupted");
}

void Deadline::check(std::string_view activity) const {
  check_cancelled();
  if (expired()) fail_timeout(activity);
}

void Deadline::fail_timeout(std::string_view activity) const {
  fail(ErrorCode::Timeout, "timed out after {:g} s {}", timeout_.count(), activity);
}

bool Deadline::try_wait(std::condition_variable_any& changed, std::unique_lock<std::mutex>& lock,
                        const std::function<bool()>& ready) const {
  while (true) {
    const InterruptScope* scope = innermost_scope();
    const auto until = scope != nullptr ? std::min(end_, scope->next_poll_) : end_;
    if (changed.wait_until(lock, stop_, until, std::cref(ready))) return true;
    // The interrupt check may take the interpreter's lock, so ours is not held across it.
    lock.unlock();
    try {
      check_cancelled();
    } catch (...) {
      lock.lock();
      throw;
    }
    lock.lock();
    if (expired()) return ready();
  }
}

void Deadline::wait(std::condition_variable_any& changed, std::unique_lock<std::mutex>& lock,
                    const std::function<bool()>& ready, std::string_view activity) const {
  if (!try_wait(changed, lock, ready)) fail_timeout(activity);
}

void Deadline::sleep(Seconds duration) const {
  std::mutex mutex;
  std::condition_variable_any never;
  std::unique_lock lock(mutex);
  within(duration).try_wait(never, lock, [] { return false; });
}

InterruptScope::InterruptScope(std::function<bool()> interrupted)
    : interrupted_(std::move(interrupted)),
      outer_(std::exchange(innermost_scope(), this)),
      next_poll_(Clock::now() + kInterruptPollPeriod) {}

InterruptScope::~InterruptScope() {
  innermost_scope() = outer_;
}

bool InterruptScope::poll() {
  const auto now = Clock::now();
  if (now < next_poll_) return false;
  next_poll_ = now + kInterruptPollPeriod;
  return interrupted_();
}

}  // namespace shardwire
