#pragma once

#include <atomic>
#include <cstdint>

#include "core/concurrency/readable_flag.hpp"

namespace shardwire::endpoint {

/// Lets other threads wake the one that polls a queue, with no system call unless it sleeps.
class WakeUp {
 public:
  /// Comes before the sleeper's last look for work.
  void arm() {
    if (untaken_ > 0) untaken_ -= flag_.take();
    is_armed_ = true;
  }
  /// Comes after the work has been left for it.
  void ring() {
    if (is_armed_.exchange(false)) force();
  }
  void force() {
    ++untaken_;  // First, since the sleeper may wake and run before this thread goes on.
    flag_.set();
  }
  [[nodiscard]] int fd() const { return flag_.fd(); }

 private:
  ReadableFlag flag_;
  std::atomic<bool> is_armed_ = false;
  std::atomic<std::uint64_t> untaken_ = 0;
};

}  // namespace shardwire::endpoint
