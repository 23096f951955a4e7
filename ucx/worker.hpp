#pragma once

#include <atomic>
#include <memory>
#include <thread>

#include "core/file_descriptor.hpp"
#include "ucx/context.hpp"

namespace shardwire::ucx {

/// Wakes a thread that sleeps in `Worker::turn`.
class Bell : Immovable {
 public:
  Bell();

  void ring() const;
  /// Sleeps until the bell has been rung or `fd` is readable. A negative time has no end.
  void wait(int fd, int milliseconds) const;

 private:
  FileDescriptor event_;
};

/// One end of one channel, used by one thread. UCX has no other way to shut a peer out than to
/// destroy the worker, with its sockets, queue pairs and queued requests.
class Worker : Immovable {
 public:
  explicit Worker(std::shared_ptr<Context> context);

  [[nodiscard]] ucp_worker_h get() const { return handle_.get(); }
  [[nodiscard]] Bytes address() const;

  /// Does what UCX has to do. If that has been nothing for a while, sleeps as `Bell::wait` does.
  void turn(const Bell& bell, int milliseconds);
  /// Puts off sleeping, since an answer is about to come.
  void stay_awake() { last_active_ = Clock::now(); }

 private:
  std::shared_ptr<Context> context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> handle_;
  int events_ = -1;
  Clock::time_point last_active_;
};

/// The owner's end of a channel, which serves the requests that UCX emulates. Once it is destroyed,
/// that reader's requests touch no memory here.
class Server : Immovable {
 public:
  explicit Server(const std::shared_ptr<Context>& context);
  ~Server();

  [[nodiscard]] const Bytes& address() const { return address_; }

 private:
  Bytes address_;
  Bell bell_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace shardwire::ucx
