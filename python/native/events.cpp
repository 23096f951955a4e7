#include "python/native/events.hpp"

#include <pthread.h>
#include <sys/eventfd.h>

#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/concurrency/release_signal.hpp"
#include "core/fail.hpp"
#include "python/native/interpreter.hpp"
#include "python/native/values.hpp"
#include "shardwire/log.hpp"

namespace shardwire::python {
namespace {

/// Messages beyond this many are only counted while Python does not collect them.
constexpr std::size_t kMaxWaitingLogs = 4096;

/// A finalizer may be waiting for the very thread that closes.
constexpr Seconds kLongestRelease{1};

struct Events {
  std::mutex mutex;
  int wakeup_fd = -1;
  bool signalled = false;
  std::vector<PyObject*> dropped;
  ReleaseSignal releasing;  ///< Held while objects that were taken from `dropped` are freed.
  std::vector<Reference> calls;
  std::vector<std::pair<LogLevel, std::string>> logs;
  std::size_t logs_lost = 0;

  void signal() {
    if (wakeup_fd >= 0 && !std::exchange(signalled, true)) ::eventfd_write(wakeup_fd, 1);
  }
};

/// Never destroyed: engine threads may outlive the interpreter.
Events*& events() {
  static auto* instance = new Events;
  return instance;
}

thread_local bool this_thread_releases = false;

/// Freeing a tensor gives up the GIL, so another thread may be half way through what was dropped.
void finish_releasing() {
  release_dropped();
  if (this_thread_releases) return;
  run_closing([] { static_cast<void>(events()->releasing.try_wait(Deadline(kLongestRelease))); });
}

void queue_log(LogLevel level, std::string_view message) {
  const std::lock_guard lock(events()->mutex);
  if (events()->logs.size() < kMaxWaitingLogs) {
    events()->logs.emplace_back(level, message);
  } else {
    ++events()->logs_lost;
  }
  events()->signal();
}

int open_wakeup_fd() {
  const std::lock_guard lock(events()->mutex);
  if (events()->wakeup_fd < 0) events()->wakeup_fd = ::eventfd(0, EFD_CLOEXEC);
  if (events()->wakeup_fd < 0) fail_system("create an eventfd");
  events()->signal();
  return events()->wakeup_fd;
}

nb::tuple take_events() {
  std::unique_lock lock(events()->mutex);
  events()->signalled = false;
  const auto waiting_calls = std::exchange(events()->calls, {});
  auto waiting_logs = std::exchange(events()->logs, {});
  if (const std::size_t lost = std::exchange(events()->logs_lost, 0); lost > 0) {
    waiting_logs.emplace_back(LogLevel::Warning,
                              fmt::format("{} more messages were lost: logging fell behind", lost));
  }
  lock.unlock();

  release_dropped();
  nb::list calls;
  for (const Reference& function : waiting_calls) calls.append(nb::handle(function.get()));
  nb::list logs;
  for (const auto& [level, message] : waiting_logs) {
    logs.append(nb::make_tuple(static_cast<int>(level), text(message)));
  }
  return nb::make_tuple(calls, logs);
}

}  // namespace

Reference keep(nb::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* dropped) {
            const std::lock_guard lock(events()->mutex);
            events()->dropped.push_back(dropped);
            events()->signal();
          }};
}

void release_dropped() {
  std::unique_lock lock(events()->mutex);
  const auto dropped = std::exchange(events()->dropped, {});
  lock.unlock();
  if (dropped.empty()) return;
  const auto hold = events()->releasing.hold();
  const bool nested = std::exchange(this_thread_releases, true);
  for (PyObject* object : dropped) Py_DECREF(object);
  this_thread_releases = nested;
}

void call_later(Reference function) {
  const std::lock_guard lock(events()->mutex);
  events()->calls.push_back(std::move(function));
  events()->signal();
}

void bind_events(nb::module_& module) {
  // A forked child would share the parent's eventfd, and may have copied its mutex while locked.
  ::pthread_atfork(nullptr, nullptr, [] { events() = new Events; });
  module.def("open_wakeup_fd", open_wakeup_fd,
             "An eventfd that is written to when there are events.");
  module.def("take_events", take_events, "The functions to call, and the (level, text) to log.");
  module.def("release_dropped", finish_releasing, "Frees what the engine has let go of.");
  module.def("capture_logs", [] { set_log_handler(queue_log); });
}

}  // namespace shardwire::python
