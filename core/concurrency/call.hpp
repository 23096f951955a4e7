#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/process_bound.hpp"
#include "core/concurrency/reentry.hpp"

namespace shardwire {

/// Counts the calls on one object, so that closing it can cancel them and wait.
class CallTracker : public Activity {
 public:
  class Ticket : Immovable {
   public:
    /// Counts one call. Refuses an object that is closed; closing it later stops `stop`.
    Ticket(CallTracker& calls, std::stop_source stop);
    ~Ticket();

   private:
    static CallTracker& usable(CallTracker& calls);

    CallTracker& calls_;
    std::stop_callback<std::function<void()>> on_close_;
  };

  /// `what` names the object in errors.
  explicit CallTracker(std::string what) : what_(std::move(what)) {}
  CallTracker(std::string what, CallTracker& owner) : CallTracker(std::move(what)) {
    follow(owner);
  }

  /// Shutting `owner`, which must outlive this tracker, shuts this one too.
  void follow(CallTracker& owner);
  /// Cancels the calls in progress and refuses new ones. It does not wait.
  void shut();
  /// Shuts, waits for the calls, and runs `release` once. Every caller returns after that has.
  void close(const std::function<void()>& release);
  [[nodiscard]] bool in_forked_child() const { return !home_.is_current(); }

 private:
  std::string what_;
  HomeProcess home_;
  std::stop_source closing_;
  std::list<std::stop_callback<std::function<void()>>> followed_;
  std::mutex mutex_;
  std::condition_variable idle_;
  int tickets_ = 0;
  std::once_flag released_;
};

/// The `close` of the public interface, which a callback may call on the object that runs it.
template <class Object>
void close_for_user(std::shared_ptr<Object> object, CallTracker& calls) {
  if (calls.in_forked_child()) return;
  calls.shut();
  wait_or_defer(calls, [object = std::move(object)] { object->close(); });
}

/// The shares of a volume, or the subscriptions of a client. It keeps none of them alive.
class Dependents : Immovable {
 public:
  /// Returns `object`, closed if the others have been.
  template <class Object>
  std::shared_ptr<Object> add(std::shared_ptr<Object> object) {
    add({object, [raw = object.get()] { raw->close(); }});
    return object;
  }
  void close();

 private:
  struct Entry {
    std::weak_ptr<void> object;
    std::function<void()> close;
  };
  void add(Entry entry);

  std::mutex mutex_;
  bool closed_ = false;
  std::vector<Entry> entries_;
  std::size_t alive_at_last_sweep_ = 0;
};

/// One call of the public interface: it has a deadline, and holds its objects open.
class Call : Immovable {
 public:
  Call(CallTracker& calls, Seconds timeout) : Call(calls, nullptr, timeout) {}
  /// `inner` follows `calls`.
  Call(CallTracker& calls, CallTracker& inner, Seconds timeout) : Call(calls, &inner, timeout) {}

  [[nodiscard]] const Deadline& deadline() const { return deadline_; }
  [[nodiscard]] std::stop_source stop_source() const { return stop_; }

  /// For a call that goes on in the background. The thread there is to be inside the result.
  const Activity& leave_thread();
  /// Lets its objects close while it waits for a thread, since all of those may be closing them.
  void suspend();
  /// Throws Cancelled if they have closed.
  void resume();

 private:
  Call(CallTracker& calls, CallTracker* inner, Seconds timeout);
  void take_tickets();

  CallTracker& calls_;
  CallTracker* inner_;
  std::optional<Inside> inside_;
  std::stop_source stop_;
  std::optional<CallTracker::Ticket> ticket_;
  std::optional<CallTracker::Ticket> inner_ticket_;
  Deadline deadline_;
};

/// Lets calls through one at a time. Unlike with a mutex, the wait has a deadline.
class TimedMutex : Immovable {
 public:
  class Lock : Immovable {
   public:
    Lock(TimedMutex& timed, const Deadline& deadline);
    ~Lock();

   private:
    TimedMutex& held_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable_any freed_;
  bool taken_ = false;
};

}  // namespace shardwire
