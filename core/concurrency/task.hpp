#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/process_bound.hpp"
#include "core/concurrency/readable_flag.hpp"
#include "core/concurrency/reentry.hpp"
#include "core/concurrency/thread_pool.hpp"

namespace shardwire {

/// The state behind a Handle.
class Task : public Activity {
 public:
  /// `stop` makes `body` end soon, or at once if it has yet to begin.
  Task(std::function<void()> body, std::stop_source stop)
      : body_(std::move(body)), stop_(std::move(stop)) {}

  /// Runs the body, unless that has begun.
  void run();
  void cancel_and_wait();
  /// The same for the public interface, where a callback may cancel the task that runs it.
  static void cancel(const std::shared_ptr<Task>& task);
  bool wait(const Deadline& deadline);
  void on_done(std::function<void()> callback);
  int fd();
  /// Throws what the body threw. Only once it is done.
  void rethrow() const;

 private:
  std::mutex mutex_;
  std::condition_variable_any ended_;
  std::function<void()> body_;
  std::stop_source stop_;
  HomeProcess home_;
  bool done_ = false;
  std::optional<ReadableFlag> done_flag_;  ///< Made when first asked for.
  std::exception_ptr failure_;
  std::vector<std::function<void()>> callbacks_;
};

/// Closes a pool that runs tasks, and waits for their `on_done`. A callback does not wait for that,
/// since two could then wait for each other.
void close_task_pool(ThreadPool& pool);

}  // namespace shardwire
