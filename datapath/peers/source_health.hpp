#pragma once

#include <atomic>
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

/// Remembers the suspects: the sources that have failed, or been silent, in the last
/// minute. The registry may still list them, so plans read from them only what no other has.
class SourceHealth {
 public:
  /// How often a call that waits should ask whether its sources are silent.
  static constexpr Seconds kCheckPeriod{0.05};

  /// Set once an answer that was overdue has come.
  using Answered = std::shared_ptr<std::atomic<bool>>;

  /// For a source that was lost, or sent damaged bytes.
  void mark_failed(VolumeId volume) { add({volume}); }
  /// For one that has not answered a request. It may only be slow, so its answer clears it.
  SourceFailure mark_silent(const PeerAddress& source, Seconds limit, Answered answered);
  /// For one whose data has stopped. An answer to a ping clears it, but that says nothing of its
  /// data link, and so works only once a minute.
  SourceFailure mark_stalled(Peer& source, Seconds limit);

  /// By volume, from 1 for the one that failed longest ago.
  using Ranks = std::map<VolumeId, int>;
  Ranks suspects();
  /// 0 for a volume that is no suspect.
  static int rank_of(const Ranks& ranks, VolumeId volume);

 private:
  struct Suspect {
    VolumeId volume{};
    Answered answered;  ///< None if only time clears it.
    Clock::time_point until = Clock::now() + std::chrono::minutes(1);

    [[nodiscard]] bool is_cleared() const { return answered && *answered; }
  };
  void add(Suspect suspect, bool clears_again = true);

  std::mutex mutex_;
  std::vector<Suspect> suspects_;
};

}  // namespace shardwire::datapath
