#include "tools/latency/floors.hpp"

#include <fcntl.h>
#include <sys/socket.h>

#include <atomic>
#include <cstring>
#include <span>
#include <thread>
#include <vector>

#include "core/concurrency/readable_flag.hpp"
#include "core/limits.hpp"
#include "endpoint/stream/spinner.hpp"
#include "net/listening.hpp"
#include "net/socket.hpp"

namespace shardwire::tools::latency {
namespace {

/// Hands a turn to another thread: through a cache line, or through the kernel.
class alignas(2 * kCacheLineBytes) Turn {
 public:
  explicit Turn(bool spins) : spins_(spins) { ::fcntl(flag_.fd(), F_SETFL, 0); }

  void give() {
    given_ = true;
    if (!spins_) flag_.set();
  }
  void take() {
    if (!spins_) flag_.clear();
    for (endpoint::Spinner spinner(Clock::duration::max()); !given_;) spinner.spin();
    given_ = false;
  }

 private:
  bool spins_;
  std::atomic<bool> given_ = false;
  ReadableFlag flag_;
};

/// One memcpy by the other thread.
class MemoryFloor final : public Floor {
 public:
  MemoryFloor(std::size_t bytes, bool spins)
      : request_(spins), answer_(spins), from_(bytes), to_(bytes), server_([this] { serve(); }) {}
  ~MemoryFloor() override {
    stopping_ = true;
    request_.give();
  }

  void exchange() override {
    request_.give();
    answer_.take();
  }

 private:
  void serve() {
    for (request_.take(); !stopping_; request_.take()) {
      std::memcpy(to_.data(), from_.data(), to_.size());
      answer_.give();
    }
  }

  Turn request_;
  Turn answer_;
  std::vector<char> from_;
  std::vector<char> to_;
  std::atomic<bool> stopping_ = false;
  std::jthread server_;
};

/// The bytes one way over loopback, and one byte the other way.
class SocketFloor final : public Floor {
 public:
  SocketFloor(std::size_t bytes, bool writes, bool spins)
      : flags_(spins ? MSG_DONTWAIT : 0),
        request_(writes ? bytes : 1),
        answer_(writes ? 1 : bytes) {
    const FileDescriptor listening =
        net::open_listening_socket(net::resolve({"127.0.0.1"}).front());
    const auto address = net::SocketAddress::of_socket(listening.get());
    near_ = FileDescriptor(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!near_ || ::connect(near_.get(), address.get(), address.length) != 0 ||
        ::fcntl(listening.get(), F_SETFL, 0) != 0) {
      fail_system("connect over loopback");
    }
    far_ = FileDescriptor(::accept4(listening.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!far_) fail_system("connect over loopback");
    net::tune_socket(near_.get());
    net::tune_socket(far_.get());
    server_ = std::jthread([this, request = request_, answer = answer_]() mutable {
      while (move_all(far_, request, false) && move_all(far_, answer, true)) {
      }
    });
  }
  ~SocketFloor() override { ::shutdown(near_.get(), SHUT_RDWR); }

  void exchange() override {
    if (!move_all(near_, request_, true) || !move_all(near_, answer_, false)) {
      fail_system("use a plain socket");
    }
  }

 private:
  bool move_all(const FileDescriptor& socket, std::span<char> rest, bool sends) const {
    for (endpoint::Spinner spinner(Clock::duration::max()); !rest.empty();) {
      const ssize_t count =
          sends ? ::send(socket.get(), rest.data(), rest.size(), flags_ | MSG_NOSIGNAL)
                : ::recv(socket.get(), rest.data(), rest.size(), flags_);
      if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) return false;
      if (count < 0) spinner.spin();
      if (count > 0) rest = rest.subspan(count);
    }
    return true;
  }

  int flags_;
  std::vector<char> request_;
  std::vector<char> answer_;
  FileDescriptor near_;
  FileDescriptor far_;
  std::jthread server_;
};

}  // namespace

std::unique_ptr<Floor> make_floor(std::string_view transport, std::size_t bytes, bool writes,
                                  bool spins) {
  if (transport == "local") return std::make_unique<MemoryFloor>(bytes, spins);
  if (transport == "tcp") return std::make_unique<SocketFloor>(bytes, writes, spins);
  return nullptr;
}

}  // namespace shardwire::tools::latency
