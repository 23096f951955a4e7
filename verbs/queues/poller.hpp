#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/readable_flag.hpp"
#include "core/immovable.hpp"
#include "verbs/devices/hardware.hpp"

namespace shardwire::verbs {

/// The transport's one thread. It sleeps until a device has an event or an alarm is due.
class Poller : Immovable {
 public:
  /// Its address is the context of its queue pair and completion queue. It is called on the
  /// poller's thread with no lock held, and may end up being destroyed there.
  class Watcher : Immovable {
   public:
    virtual ~Watcher() = default;

    [[nodiscard]] virtual const Device& device() const = 0;
    virtual void on_completions() = 0;
    virtual void on_alarm() = 0;
    /// Its queue pair, completion queue or device has failed.
    virtual void on_fatal_event(ibv_event_type event) = 0;
  };

  explicit Poller(const Hardware& hardware);
  ~Poller();

  void watch(const std::shared_ptr<Watcher>& watcher);
  void forget(const Watcher* watcher);
  void set_alarm(const Watcher* watcher, Clock::time_point time);

 private:
  void run();
  /// Returns the milliseconds until the next alarm, or -1.
  int fire_due_alarms();
  // These return false once the descriptor is dead.
  bool take_completion_event(const Device& device);
  bool take_async_event(const Device& device);

  std::shared_ptr<Watcher> find(const void* context);
  std::vector<std::shared_ptr<Watcher>> affected_watchers(const Device& device,
                                                          const ibv_async_event& event);
  std::vector<std::shared_ptr<Watcher>> watchers_of(const Device& device);

  const Hardware* hardware_;
  ReadableFlag wakeup_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::unordered_map<const void*, std::weak_ptr<Watcher>> watchers_;
  std::multimap<Clock::time_point, const Watcher*> alarms_;
  std::thread thread_;
};

}  // namespace shardwire::verbs
