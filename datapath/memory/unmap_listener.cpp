#include "datapath/memory/unmap_listener.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include <array>
#include <atomic>
#include <latch>
#include <mutex>
#include <thread>
#include <utility>

#include "core/concurrency/readable_flag.hpp"
#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/file_descriptor.hpp"

namespace shardwire::datapath {
namespace {

FileDescriptor open_userfaultfd() {
  // UFFD_USER_MODE_ONLY, of Linux 5.11, which older headers lack. With it this takes no privilege.
  constexpr int kUserModeOnly = 1;
  FileDescriptor file(
      static_cast<int>(::syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | kUserModeOnly)));
  uffdio_api request{};
  request.api = UFFD_API;
  request.features =
      UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP;
  if (!file || ::ioctl(file.get(), UFFDIO_API, &request) != 0) fail_system("use userfaultfd");
  return file;
}

AddressRange pages_lost_in(const uffd_msg& event) {
  if (event.event != UFFD_EVENT_REMAP) return {event.arg.remove.start, event.arg.remove.end};
  return {event.arg.remap.from, event.arg.remap.from + event.arg.remap.len};
}

}  // namespace

class UnmapListener::Monitor : Immovable {
 public:
  static Monitor* acquire() {
    Shared& process = shared();
    const std::lock_guard lock(process.mutex);
    if (process.users == 0) process.monitor = new Monitor;
    ++process.users;
    return process.monitor;
  }

  static void release() {
    Shared& process = shared();
    const std::lock_guard lock(process.mutex);
    if (--process.users == 0) delete process.monitor;
  }

  /// Moves a callback in. It was allocated before, since nobody may allocate under the mutex.
  void add(std::list<Callback>& callback) {
    // An event from before now may be about earlier memory at the caller's addresses. While any is
    // on its way, the kernel answers even this empty request with EAGAIN.
    uffdio_writeprotect nothing{};
    while (::ioctl(events_.get(), UFFDIO_WRITEPROTECT, &nothing) != 0 && errno == EAGAIN) {
      std::this_thread::yield();
    }
    const std::lock_guard lock(mutex_);
    callbacks_.splice(callbacks_.end(), callback);
  }

  void remove(std::list<Callback>::iterator entry) {
    std::list<Callback> removed;
    const std::lock_guard lock(mutex_);
    removed.splice(removed.end(), callbacks_, entry);
  }

  void include(AddressRange mapping) const {
    // No page is ever protected, so this mode brings the events and no faults.
    uffdio_register request{};
    request.range = {mapping.begin, mapping.end - mapping.begin};
    request.mode = UFFDIO_REGISTER_MODE_WP;
    if (::ioctl(events_.get(), UFFDIO_REGISTER, &request) != 0) {
      fail_system("register it with userfaultfd");
    }
  }

  void catch_up() {
    if (!delivering_) return;
    const std::lock_guard lock(mutex_);
  }

 private:
  struct Shared {
    std::mutex mutex;
    Monitor* monitor = nullptr;
    std::size_t users = 0;
  };

  static Shared& shared() {
    static Shared* const process = [] {
      ::pthread_atfork([] { shared().mutex.lock(); }, [] { shared().mutex.unlock(); },
                       [] {
                         // A child's copy would keep the parent's mappings registered after the
                         // thread has gone, and then munmap would never return.
                         if (std::exchange(shared().users, 0) > 0) shared().monitor->events_ = {};
                         shared().mutex.unlock();
                       });
      return new Shared;
    }();
    return *process;
  }

  // A thread allocates as it starts, so nothing is registered until then.
  Monitor() : thread_(start_thread("shardwire-unmap", [this] { run(); })) { started_.wait(); }

  ~Monitor() {
    stop_.set();
    thread_.join();
  }

  void run() {
    started_.count_down();
    std::array<pollfd, 2> files = {{{events_.get(), POLLIN, 0}, {stop_.fd(), POLLIN, 0}}};
    while (files[1].revents == 0) {
      if (::poll(files.data(), files.size(), -1) > 0) deliver();
    }
    // This unregisters every mapping, before the thread frees memory on its way out.
    events_ = {};
  }

  void deliver() {
    const std::lock_guard lock(mutex_);
    // Reading an event lets its munmap return, before any callback has run.
    delivering_ = true;
    if (uffd_msg event{}; ::read(events_.get(), &event, sizeof event) > 0) {
      for (const Callback& callback : callbacks_) callback(pages_lost_in(event));
    }
    delivering_ = false;
  }

  FileDescriptor events_ = open_userfaultfd();
  ReadableFlag stop_;
  std::latch started_{1};
  std::atomic<bool> delivering_ = false;
  std::mutex mutex_;
  std::list<Callback> callbacks_;
  std::thread thread_;
};

UnmapListener::UnmapListener(Callback callback)
    : node_{std::move(callback)}, entry_(node_.begin()), monitor_(Monitor::acquire()) {
  monitor_->add(node_);
}

UnmapListener::~UnmapListener() {
  if (!home_.is_current()) return;
  monitor_->remove(entry_);
  Monitor::release();
}

void UnmapListener::include(AddressRange mapping) const {
  monitor_->include(mapping);
}

void UnmapListener::catch_up() const {
  monitor_->catch_up();
}

}  // namespace shardwire::datapath
