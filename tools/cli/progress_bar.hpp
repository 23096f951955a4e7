#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"

namespace shardwire::tools {

/// A line on standard error, erased on destruction. It shows only on a terminal.
class ProgressBar : Immovable {
 public:
  explicit ProgressBar(std::string label);
  ~ProgressBar();

  void update(std::uint64_t done_bytes, std::uint64_t total_bytes);
  /// For ReadOptions::progress.
  [[nodiscard]] std::function<void(std::uint64_t, std::uint64_t)> callback();

 private:
  std::string label_;
  bool visible_;
  Clock::time_point next_draw_;
};

}  // namespace shardwire::tools
