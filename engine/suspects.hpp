#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>

#include "core/deadline.hpp"

namespace shardwire::engine {

/// The volumes that were lost or silent a short while ago. The registry may still list them, so
/// plans read from them only what no other has.
class Suspects {
 public:
  /// False if it was one already.
  bool add(std::uint64_t volume) {
    const std::lock_guard lock(mutex_);
    return until_.insert_or_assign(volume, Clock::now() + kSuspectedFor).second;
  }

  std::set<std::uint64_t> current() {
    const std::lock_guard lock(mutex_);
    std::erase_if(until_, [](const auto& entry) { return entry.second < Clock::now(); });
    std::set<std::uint64_t> volumes;
    for (const auto& [volume, until] : until_) volumes.insert(volume);
    return volumes;
  }

 private:
  static constexpr std::chrono::seconds kSuspectedFor{60};

  std::mutex mutex_;
  std::map<std::uint64_t, Clock::time_point> until_;
};

}  // namespace shardwire::engine
