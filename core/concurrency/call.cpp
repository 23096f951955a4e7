#include "core/concurrency/call.hpp"

#include <utility>

#include "core/fail.hpp"

namespace shardwire {

Gate::Pass::Pass(Gate& gate, std::stop_source stop)
    : gate_(usable(gate)), on_close_(gate.closing_.get_token(), [stop = std::move(stop)]() mutable {
        stop.request_stop();
      }) {
  const std::lock_guard lock(gate_.mutex_);
  if (gate_.closing_.stop_requested()) invalid("the {} is closed", gate_.what_);
  ++gate_.passes_;
}

Gate& Gate::Pass::usable(Gate& gate) {
  if (gate.in_forked_child()) invalid("the {} was made before a fork; make a new one", gate.what_);
  return gate;
}

Gate::Pass::~Pass() {
  const std::lock_guard lock(gate_.mutex_);
  if (--gate_.passes_ == 0) gate_.idle_.notify_all();
}

void Gate::follow(Gate& owner) {
  add_to(owner);
  followed_.emplace_back(owner.closing_.get_token(), [this] { shut(); });
}

void Gate::shut() {
  closing_.request_stop();
}

void Gate::close(const std::function<void()>& release) {
  if (in_forked_child()) return;
  shut();
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return passes_ == 0; });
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
  std::erase_if(entries_, [](const Entry& each) { return each.object.expired(); });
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

Call::Call(Gate& gate, Gate* inner, Seconds timeout)
    : gate_(gate),
      inner_(inner),
      inside_(std::in_place, inner != nullptr ? *inner : gate),
      deadline_(timeout, stop_.get_token()) {
  pass();
}

void Call::pass() {
  pass_.emplace(gate_, stop_);
  if (inner_ != nullptr) inner_pass_.emplace(*inner_, stop_);
}

const Activity& Call::leave_thread() {
  inside_.reset();
  return inner_ != nullptr ? *inner_ : gate_;
}

void Call::suspend() {
  inner_pass_.reset();
  pass_.reset();
}

void Call::resume() {
  try {
    pass();
  } catch (const Error& error) {
    throw Error(ErrorCode::Cancelled, error.what());
  }
}

Turnstile::Turn::Turn(Turnstile& turnstile, const Deadline& deadline) : turnstile_(turnstile) {
  std::unique_lock lock(turnstile_.mutex_);
  deadline.wait(
      turnstile_.freed_, lock, [this] { return !turnstile_.taken_; },
      "waiting for an earlier call on the same object");
  turnstile_.taken_ = true;
}

Turnstile::Turn::~Turn() {
  const std::lock_guard lock(turnstile_.mutex_);
  turnstile_.taken_ = false;
  turnstile_.freed_.notify_all();
}

}  // namespace shardwire
