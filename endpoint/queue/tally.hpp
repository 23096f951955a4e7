#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "core/immovable.hpp"
#include "endpoint/queue/wake_up.hpp"
#include "shardwire/error.hpp"

namespace shardwire::endpoint {

/// Counts the pieces of a post's work, which other threads report as they end.
class Tally : Immovable {
 public:
  explicit Tally(std::shared_ptr<WakeUp> wake_up) : wake_up_(std::move(wake_up)) {}

  void expect_one() { ++unreported_; }
  void report(const std::optional<Error>& error) {
    if (error) {
      const std::lock_guard lock(mutex_);
      // A job that fails takes others with it, whose errors say less.
      if (!error_ || error_->code() == ErrorCode::PeerLost) error_ = error;
    }
    const auto wake_up = wake_up_;  // After the last report, this may be destroyed.
    if (--unreported_ == 0) wake_up->ring();
  }
  [[nodiscard]] bool is_complete() const { return unreported_ == 0; }
  /// Once it is complete.
  std::optional<Error> take_error() { return std::exchange(error_, std::nullopt); }

  std::atomic<bool> stopped = false;

 private:
  std::shared_ptr<WakeUp> wake_up_;
  std::atomic<std::size_t> unreported_ = 0;
  std::mutex mutex_;
  std::optional<Error> error_;
};

}  // namespace shardwire::endpoint
