#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "datapath/peers/peer.hpp"

namespace shardwire::datapath {

/// Why a call cannot count on a source.
struct SourceFailure {
  Error error;
  bool silent = false;  ///< It has only not answered, and still may.
};

/// Decides when a source is silent, and remembers the suspects: those that failed in the last
/// minute. The registry may still list them, so plans read from them only what no other has.
class SourceHealth {
 public:
  /// How often a call that waits should ask whether its sources are silent.
  static constexpr Seconds kCheckPeriod{0.05};

  /// For a source that was lost, or sent damaged bytes.
  void mark_failed(VolumeId volume) { add({volume}); }
  /// Marks a source that has been `quiet_for` too long. It is a suspect only until it answers.
  SourceFailure mark_silent(const std::shared_ptr<Peer>& peer, Seconds limit);

  /// By volume, from 1 for the one that failed longest ago.
  using Ranks = std::map<VolumeId, int>;
  Ranks suspects();
  /// 0 for a volume that is no suspect.
  static int rank_of(const Ranks& ranks, VolumeId volume);

 private:
  struct Suspect {
    VolumeId volume{};
    std::weak_ptr<Peer> silent;
    Clock::time_point since = Clock::now();
  };
  void add(Suspect suspect);

  std::mutex mutex_;
  std::vector<Suspect> suspects_;
};

}  // namespace shardwire::datapath
