#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "core/concurrency/mailbox.hpp"
#include "core/concurrency/readable_flag.hpp"
#include "core/immovable.hpp"

namespace shardwire {

/// Hands tasks to a thread that polls. Those that come after its end never run.
class Inbox : Immovable {
 public:
  void post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    if (!waiting_.exchange(true)) wakeup_.set();
  }

  /// Waits for `task`, which must not wait for a peer, and throws what it throws.
  void call(const std::function<void()>& task) {
    const auto result = std::make_shared<Mailbox<std::optional<Error>>>();
    post([&task, result] {
      try {
        task();
        result->push({});
      } catch (...) {
        result->push(current_error());
      }
    });
    if (const auto failure = result->pop_uninterruptibly()) throw Error(*failure);
  }

  /// Returns whether there were any.
  bool run_tasks() {
    if (!waiting_) return false;
    std::unique_lock lock(mutex_);
    waiting_ = false;
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const auto& task : tasks) task();
    return true;
  }

  [[nodiscard]] const ReadableFlag& wakeup() const { return wakeup_; }

 private:
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  std::atomic<bool> waiting_ = false;
  ReadableFlag wakeup_;
};

}  // namespace shardwire
