#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>

#include "core/deadline.hpp"
#include "core/process_bound.hpp"

namespace shardwire::engine {

/// Counts the calls on one object, so that closing it can cancel them and wait.
class Gate : Immovable {
 public:
  class Pass : Immovable {
   public:
    /// Refuses a closed gate. Closing it later stops `stop`.
    Pass(Gate& gate, std::stop_source stop);
    ~Pass();

   private:
    static Gate& usable(Gate& gate);

    Gate& gate_;
    std::stop_callback<std::function<void()>> on_close_;
  };

  /// `what` names the object in errors.
  explicit Gate(std::string what) : what_(std::move(what)) {}

  /// Returns once no call is in progress. Of several callers, one gets true.
  bool close();
  [[nodiscard]] bool in_forked_child() const { return !home_.is_current(); }

 private:
  std::string what_;
  HomeProcess home_;
  std::stop_source closing_;
  std::mutex mutex_;
  std::condition_variable idle_;
  int passes_ = 0;
};

/// One call of the public interface: it has a deadline, and holds its objects open.
class Call : Immovable {
 public:
  Call(Gate& gate, Seconds timeout) : pass_(gate, stop_), deadline_(timeout, stop_.get_token()) {}
  Call(Gate& gate, Gate& inner, Seconds timeout) : Call(gate, timeout) {
    inner_pass_.emplace(inner, stop_);
  }

  [[nodiscard]] const Deadline& deadline() const { return deadline_; }
  [[nodiscard]] std::stop_source stop_source() const { return stop_; }

 private:
  std::stop_source stop_;
  Gate::Pass pass_;
  std::optional<Gate::Pass> inner_pass_;
  Deadline deadline_;
};

/// Lets calls through one at a time. Unlike with a mutex, the wait has a deadline.
class Turnstile : Immovable {
 public:
  class Turn : Immovable {
   public:
    Turn(Turnstile& turnstile, const Deadline& deadline);
    ~Turn();

   private:
    Turnstile& turnstile_;
  };

 private:
  std::mutex mutex_;
  std::condition_variable_any freed_;
  bool taken_ = false;
};

}  // namespace shardwire::engine
