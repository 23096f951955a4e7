#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"
#include "verbs/devices/hardware.hpp"

namespace shardwire::verbs {

/// A thread for each device that has had a watcher, asleep until the device has completions or an
/// alarm is due. They share no lock for those. The first thread runs from the start, since it also
/// takes the asynchronous events of all devices.
class Poller : Immovable {
  class Loop;

 public:
  /// Its address is the context of its queue pair and completion queue. It is called on the
  /// poller's threads with no lock held, and may end up being destroyed there.
  class Watcher : Immovable {
   public:
    virtual ~Watcher() = default;

    [[nodiscard]] virtual const Device& device() const = 0;
    virtual void on_completions() = 0;
    virtual void on_alarm() = 0;
    /// Its queue pair, completion queue or device has failed. This may overlap the other calls.
    virtual void on_fatal_event(ibv_event_type event) = 0;

   protected:
    /// Only once it is watched.
    void set_alarm(Clock::time_point time) const;
    /// For the start of its destructor.
    void stop_watching() const;

   private:
    friend Poller;
    Loop* loop_ = nullptr;
  };

  explicit Poller(const Hardware& hardware);
  ~Poller();

  /// Throws if it is the device's first watcher, and no thread can be started.
  void watch(const std::shared_ptr<Watcher>& watcher);

 private:
  /// Returns false once the descriptor is dead.
  bool take_async_event(const Device& device);
  std::vector<std::shared_ptr<Watcher>> affected_watchers(const Device& device,
                                                          const ibv_async_event& event);

  std::mutex mutex_;
  std::map<const Device*, Loop*> serving_;
  std::vector<std::unique_ptr<Loop>> loops_;
};

}  // namespace shardwire::verbs
