#pragma once

#include <atomic>

#include "core/concurrency/readable_flag.hpp"

namespace shardwire::endpoint {

/// Lets other threads wake the one that polls a queue, with no system call unless it sleeps.
class WakeUp {
 public:
  /// Comes before the sleeper's last look for work.
  void arm() {
    if (is_readable_.exchange(false)) flag_.clear();
    is_armed_ = true;
  }
  /// Comes after the work has been left for it.
  void ring() {
    if (is_armed_.exchange(false)) force();
  }
  void force() {
    flag_.set();
    is_readable_ = true;
  }
  [[nodiscard]] int fd() const { return flag_.fd(); }

 private:
  ReadableFlag flag_;
  std::atomic<bool> is_armed_ = false;
  std::atomic<bool> is_readable_ = false;
};

}  // namespace shardwire::endpoint
