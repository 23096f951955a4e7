#pragma once

#include <poll.h>

#include <optional>

#include "core/concurrency/deadline.hpp"
#include "core/file_descriptor.hpp"

namespace shardwire::endpoint {

/// One file descriptor for an event loop, in place of all that a queue's own thread would sleep on.
class EventFile {
 public:
  /// It is readable whenever `wake_up` is.
  explicit EventFile(int wake_up);

  [[nodiscard]] int fd() const { return epoll_.get(); }
  /// From now on it is also readable when `file` is ready, and from `alarm`.
  void watch(pollfd file, std::optional<Clock::time_point> alarm);

 private:
  [[nodiscard]] bool add(pollfd file) const;

  FileDescriptor epoll_;
  FileDescriptor timer_;
  int watched_ = -1;
};

}  // namespace shardwire::endpoint
