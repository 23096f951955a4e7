#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "core/deadline.hpp"

namespace shardwire::engine {

/// Lets a thread wait until every hold that it handed out has been dropped.
class ReleaseSignal {
 public:
  [[nodiscard]] std::shared_ptr<void> hold() const {
    const std::lock_guard lock(state_->mutex);
    ++state_->holds;
    return {nullptr, [state = state_](void*) {
              const std::lock_guard release_lock(state->mutex);
              --state->holds;
              state->changed.notify_all();
            }};
  }

  void wait(const Deadline& deadline, std::string_view activity) const {
    std::unique_lock lock(state_->mutex);
    deadline.wait(state_->changed, lock, [this] { return state_->holds == 0; }, activity);
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable_any changed;
    int holds = 0;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace shardwire::engine
