#include "core/concurrency/call.hpp"

#include <utility>

#include "core/fail.hpp"

namespace shardwire {

CallTracker::Ticket::Ticket(CallTracker& calls, std::stop_source stop)
    : calls_(usable(calls)),
      on_close_(calls.closing_.get_token(),
                [stop = std::move(stop)]() mutable { stop.request_stop(); }) {
  const std::lock_guard lock(calls_.mutex_);
  if (calls_.closing_.stop_requested()) invalid("the {} is closed", calls_.what_);
  ++calls_.tickets_;
}

CallTracker& CallTracker::Ticket::usable(CallTracker& calls) {
  if (calls.in_forked_child())
    invalid("the {} was made before a fork; make a new one", calls.what_);
  return calls;
}

CallTracker::Ticket::~Ticket() {
  const std::lock_guard lock(calls_.mutex_);
  if (--calls_.tickets_ == 0) calls_.idle_.notify_all();
}

void CallTracker::follow(CallTracker& owner) {
  add_to(owner);
  followed_.emplace_back(owner.closing_.get_token(), [this] { shut(); });
}

void CallTracker::shut() {
  closing_.request_stop();
}

void CallTracker::close(const std::function<void()>& release) {
  if (in_forked_child()) return;
  shut();
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return tickets_ == 0; });
  lock.unlock();
  // What is let go may have a deleter of the user's, which may close too.
  const Inside inside(*this);
  std::call_once(released_, release);
}

void Dependents::add(Entry entry) {
  std::unique_lock lock(mutex_);
  if (closed_) {
    lock.unlock();
    entry.close();
    return;
  }
  // Only once the list has doubled, since a program may keep thousands that it has closed.
  if (entries_.size() >= 2 * alive_at_last_sweep_) {
    std::erase_if(entries_, [](const Entry& each) { return each.object.expired(); });
    alive_at_last_sweep_ = entries_.size();
  }
  entries_.push_back(std::move(entry));
}

void Dependents::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto entries = std::exchange(entries_, {});
  lock.unlock();
  for (const Entry& entry : entries) {
    if (const auto alive = entry.object.lock()) entry.close();
  }
}

Call::Call(CallTracker& calls, CallTracker* inner, Seconds timeout)
    : calls_(calls),
      inner_(inner),
      inside_(std::in_place, inner != nullptr ? *inner : calls),
      deadline_(timeout, stop_.get_token()) {
  take_tickets();
}

void Call::take_tickets() {
  ticket_.emplace(calls_, stop_);
  if (inner_ != nullptr) inner_ticket_.emplace(*inner_, stop_);
}

const Activity& Call::leave_thread() {
  inside_.reset();
  return inner_ != nullptr ? *inner_ : calls_;
}

void Call::suspend() {
  inner_ticket_.reset();
  ticket_.reset();
}

void Call::resume() {
  try {
    take_tickets();
  } catch (const Error& error) {
    throw Error(ErrorCode::Cancelled, error.what());
  }
}

TimedMutex::Lock::Lock(TimedMutex& timed, const Deadline& deadline) : held_(timed) {
  std::unique_lock lock(held_.mutex_);
  deadline.wait(
      held_.freed_, lock, [this] { return !held_.taken_; },
      "waiting for an earlier call on the same object");
  held_.taken_ = true;
}

TimedMutex::Lock::~Lock() {
  const std::lock_guard lock(held_.mutex_);
  held_.taken_ = false;
  held_.freed_.notify_all();
}

}  // namespace shardwire
