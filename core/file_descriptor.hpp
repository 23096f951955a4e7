#pragma once

#include <unistd.h>

#include <utility>

namespace shardwire {

class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int fd, int (*close)(int) = ::close) : fd_(fd), close_(close) {}
  FileDescriptor(FileDescriptor&& other) noexcept : fd_(other.release()), close_(other.close_) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    FileDescriptor taken(std::move(other));
    std::swap(fd_, taken.fd_);
    std::swap(close_, taken.close_);
    return *this;
  }
  FileDescriptor(const FileDescriptor&) = delete;
  FileDescriptor& operator=(const FileDescriptor&) = delete;
  ~FileDescriptor() {
    if (fd_ >= 0) close_(fd_);
  }

  [[nodiscard]] int get() const { return fd_; }
  int release() { return std::exchange(fd_, -1); }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  int (*close_)(int) = ::close;
};

}  // namespace shardwire
