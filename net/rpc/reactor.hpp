#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/thread_pool.hpp"
#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"

namespace shardwire::net {

/// A fixed set of threads that run socket handlers, timers and memory copies. None of them blocks.
class Reactor : Immovable {
 public:
  explicit Reactor(unsigned threads);
  ~Reactor();

  [[nodiscard]] unsigned threads() const { return thread_count_; }
  void post(std::function<void()> work);
  /// Runs work that blocks on other threads, which start on demand.
  void post_blocking(std::function<void()> work);
  /// Calls `work` with each number below `count`, on this thread and up to `helpers` of the
  /// reactor's, and returns when all calls have. `work` neither blocks nor throws.
  void run_in_parallel(std::size_t count, std::int64_t helpers,
                       const std::function<void(std::size_t)>& work);
  /// Whether this thread runs any reactor's handlers, and so must not wait for a peer.
  static bool is_this_thread();
  /// Returns once no handler runs, and none ever will.
  void stop();

 private:
  friend class Watch;
  friend class Timer;
  struct Context;

  unsigned thread_count_;
  std::shared_ptr<Context> context_;
  std::mutex stop_mutex_;
  std::vector<std::thread> threads_;
  ThreadPool blocking_{"shardwire-wait", 16};
};

/// Owns a non-blocking socket. Each handler runs once, unless the Watch is destroyed first.
class Watch : Immovable {
 public:
  Watch(Reactor& reactor, FileDescriptor socket);
  ~Watch();

  [[nodiscard]] int fd() const { return fd_; }
  void when_readable(std::function<void()> handler);
  void when_writable(std::function<void()> handler);

 private:
  struct State;
  int fd_;
  std::unique_ptr<State> state_;
};

/// Runs a handler after a delay. Destruction cancels it, unless it is already due.
class Timer : Immovable {
 public:
  Timer(Reactor& reactor, Clock::duration delay, std::function<void()> handler);
  ~Timer();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace shardwire::net
