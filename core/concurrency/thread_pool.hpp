#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/immovable.hpp"

namespace shardwire {

/// Threads for work that blocks. They start on demand, up to a cap, and sleep when idle.
class ThreadPool : Immovable {
 public:
  ThreadPool(const char* name, std::size_t max_threads);
  ~ThreadPool();

  /// `work` does not throw. A closed pool leaves it as it is, and returns false.
  bool submit(std::function<void()>&& work);
  /// Whether some work has to wait until other work ends.
  [[nodiscard]] bool is_backed_up() const;
  /// Ends the threads once they have run what is queued, and waits for that.
  void close();
  /// The same, without the wait.
  void release();

 private:
  struct Queue;

  std::vector<std::thread> take_threads();

  const char* name_;
  std::size_t max_threads_;
  std::shared_ptr<Queue> queue_;
};

}  // namespace shardwire
