#include "net/close_on_fork.hpp"

#include <fcntl.h>
#include <pthread.h>

#include <algorithm>
#include <vector>

namespace shardwire::net {
namespace {

/// Linux has no O_CLOFORK, so fork handlers do its work.
struct ClosedOnFork {
  std::mutex mutex;
  std::vector<bool> marked;  ///< By number. Unlike a set, a child can clear it without `free`.
};

ClosedOnFork& closed_on_fork() {
  // Never destroyed: threads may close sockets while the process exits.
  static auto* instance = new ClosedOnFork;
  return *instance;
}

/// The child's copies of the parent's objects still hold the numbers, so each stays taken by a
/// descriptor that can be neither read nor written.
void close_in_child() {
  std::vector<bool>& marked = closed_on_fork().marked;
  FileDescriptor blank;
  for (int number = 0; number < std::ssize(marked); ++number) {
    if (!marked[number]) continue;
    ::close(number);  // First, to make room in a process that is out of descriptors.
    if (!blank) blank = FileDescriptor(::open("/", O_PATH | O_CLOEXEC));
    if (blank.get() == number) {
      blank.release();
    } else {
      ::dup3(blank.get(), number, O_CLOEXEC);
    }
  }
  marked.clear();
  closed_on_fork().mutex.unlock();
}

// At load, since a fork must not come between the first socket and this.
[[gnu::constructor]] void add_fork_handlers() {
  ::pthread_atfork([] { closed_on_fork().mutex.lock(); }, [] { closed_on_fork().mutex.unlock(); },
                   close_in_child);
}

void mark(int fd, bool closed) {
  std::vector<bool>& marked = closed_on_fork().marked;
  marked.resize(std::max<std::size_t>(marked.size(), fd + 1));
  marked[fd] = closed;
}

int forget_and_close(int fd) {
  const auto lock = lock_closed_on_fork();
  mark(fd, false);
  return ::close(fd);
}

}  // namespace

FileDescriptor open_closed_on_fork(const std::function<int()>& open) {
  const auto lock = lock_closed_on_fork();
  FileDescriptor file(open());
  if (!file) return file;
  mark(file.get(), true);
  return FileDescriptor(file.release(), forget_and_close);
}

std::unique_lock<std::mutex> lock_closed_on_fork() {
  return std::unique_lock(closed_on_fork().mutex);
}

}  // namespace shardwire::net
