#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string_view>

#include "core/concurrency/deadline.hpp"
#include "core/hold.hpp"

namespace shardwire {

/// Lets a thread wait until every hold that it handed out has been dropped.
class ReleaseSignal {
 public:
  [[nodiscard]] Hold hold() const {
    const std::lock_guard lock(state_->mutex);
    ++state_->holds;
    return on_release([state = state_] {
      const std::lock_guard release_lock(state->mutex);
      --state->holds;
      state->changed.notify_all();
    });
  }

  [[nodiscard]] bool is_released() const {
    const std::lock_guard lock(state_->mutex);
    return state_->holds == 0;
  }

  [[nodiscard]] bool try_wait(const Deadline& deadline) const {
    std::unique_lock lock(state_->mutex);
    return deadline.try_wait(state_->changed, lock, [this] { return state_->holds == 0; });
  }

  void wait(const Deadline& deadline, std::string_view activity) const {
    if (!try_wait(deadline)) deadline.fail_timeout(activity);
  }

  /// For memory that the caller may free next, so that not even an interrupt may end the wait.
  void wait_uninterruptibly() const {
    std::unique_lock lock(state_->mutex);
    state_->changed.wait(lock, [this] { return state_->holds == 0; });
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable_any changed;
    int holds = 0;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace shardwire
