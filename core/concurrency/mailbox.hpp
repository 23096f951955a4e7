#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>

#include "core/concurrency/deadline.hpp"

namespace shardwire {

/// Carries results from any thread to the one that drives a call.
template <class Item>
class Mailbox {
 public:
  void push(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    arrived_.notify_all();
  }

  /// None if time runs out. Throws Cancelled.
  std::optional<Item> try_pop(const Deadline& deadline) {
    std::unique_lock lock(mutex_);
    if (!deadline.try_wait(arrived_, lock, [this] { return !items_.empty(); })) return {};
    return take();
  }

  Item pop(const Deadline& deadline, std::string_view activity) {
    std::unique_lock lock(mutex_);
    deadline.wait(arrived_, lock, [this] { return !items_.empty(); }, activity);
    return take();
  }

  /// For draining, where the item is certain to come and nothing may cut the wait short.
  Item pop_uninterruptibly() {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, [this] { return !items_.empty(); });
    return take();
  }

 private:
  Item take() {
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<Item> items_;
};

}  // namespace shardwire
