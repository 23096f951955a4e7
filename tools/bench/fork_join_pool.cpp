#include "tools/bench/fork_join_pool.hpp"

#include <algorithm>
#include <utility>

namespace shardwire::tools::bench {

ForkJoinPool::ForkJoinPool(std::size_t size) {
  for (std::size_t i = 1; i < size; ++i) {
    helpers_.emplace_back([this](const std::stop_token& stop) { help(stop); });
  }
}

void ForkJoinPool::run(std::size_t count, const std::function<void(std::size_t)>& task) {
  if (count == 0) return;
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  next_ = 0;
  helpers_wanted_ = std::min(count - 1, helpers_.size());
  lock.unlock();
  if (count > 1) started_.notify_all();
  take_tasks();
  lock.lock();
  helpers_wanted_ = 0;
  finished_.wait(lock, [&] { return working_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ForkJoinPool::help(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (started_.wait(lock, stop, [&] { return helpers_wanted_ > 0; })) {
    --helpers_wanted_;
    ++working_;
    lock.unlock();
    take_tasks();
    lock.lock();
    if (--working_ == 0) finished_.notify_one();
  }
}

void ForkJoinPool::take_tasks() {
  try {
    for (std::size_t index = next_++; index < count_; index = next_++) (*task_)(index);
  } catch (...) {
    next_ = count_;
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
  }
}

}  // namespace shardwire::tools::bench
