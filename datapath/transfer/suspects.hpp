#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <vector>

#include "core/concurrency/deadline.hpp"

namespace shardwire::datapath {

/// The volumes that were lost, silent or damaged a short while ago. The registry may still list
/// them, so plans read from them only what no other has, and last from the one that failed last.
class Suspects {
 public:
  /// By volume, from 1 for the one that failed longest ago.
  using Ranks = std::map<std::uint64_t, int>;

  /// 0 for a volume that is no suspect.
  static int rank_of(const Ranks& ranks, std::uint64_t volume) {
    const auto found = ranks.find(volume);
    return found != ranks.end() ? found->second : 0;
  }

  void add(std::uint64_t volume) {
    const std::lock_guard lock(mutex_);
    std::erase_if(suspects_, [&](const Suspect& suspect) { return suspect.volume == volume; });
    suspects_.push_back({volume, Clock::now() + kSuspectedFor});
  }

  Ranks current() {
    const std::lock_guard lock(mutex_);
    std::erase_if(suspects_, [](const Suspect& suspect) { return suspect.until < Clock::now(); });
    Ranks ranks;
    for (int rank = 0; const Suspect& suspect : suspects_) ranks[suspect.volume] = ++rank;
    return ranks;
  }

 private:
  static constexpr std::chrono::seconds kSuspectedFor{60};

  struct Suspect {
    std::uint64_t volume;
    Clock::time_point until;
  };

  std::mutex mutex_;
  std::vector<Suspect> suspects_;
};

}  // namespace shardwire::datapath
