#pragma once

#include <sys/eventfd.h>

#include "core/fail.hpp"
#include "core/file_descriptor.hpp"

namespace shardwire {

/// A flag for other people's event loops: its file descriptor is readable while it is set.
class ReadableFlag {
 public:
  ReadableFlag() : file_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (!file_) fail_system("make a file descriptor to wait on");
  }

  [[nodiscard]] int fd() const { return file_.get(); }
  void set() const { ::eventfd_write(fd(), 1); }
  void clear() const { static_cast<void>(take()); }
  /// Clears it, and says how often it had been set.
  [[nodiscard]] eventfd_t take() const {
    eventfd_t count = 0;
    ::eventfd_read(fd(), &count);
    return count;
  }

 private:
  FileDescriptor file_;
};

}  // namespace shardwire
