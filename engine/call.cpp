#include "engine/call.hpp"

#include <utility>

#include "core/fail.hpp"

namespace shardwire::engine {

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

bool Gate::close() {
  if (in_forked_child()) return false;
  const bool first = closing_.request_stop();
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return passes_ == 0; });
  return first;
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

}  // namespace shardwire::engine
