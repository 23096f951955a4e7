#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/immovable.hpp"

namespace shardwire::tools::bench {

/// Threads for a parallel loop. They start once, so that starting them is never timed. The caller
/// is one of them.
class ForkJoinPool : Immovable {
 public:
  explicit ForkJoinPool(std::size_t size);

  [[nodiscard]] std::size_t size() const { return helpers_.size() + 1; }
  /// Calls `task` with each index below `count`. Once all have ended, throws what the first threw.
  void run(std::size_t count, const std::function<void(std::size_t)>& task);

 private:
  void help(const std::stop_token& stop);
  void take_tasks();

  std::mutex mutex_;
  std::condition_variable_any started_;
  std::condition_variable finished_;
  const std::function<void(std::size_t)>* task_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::size_t helpers_wanted_ = 0;  ///< Helpers that may still join this loop.
  std::size_t working_ = 0;
  std::exception_ptr failure_;
  std::vector<std::jthread> helpers_;
};

}  // namespace shardwire::tools::bench
