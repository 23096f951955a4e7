#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>

#include "engine/records_generated.h"
#include "engine/volume/volume_core.hpp"

namespace shardwire::engine {

/// Keeps a new rank from taking a name, or a place in a run, from a job that is alive.
///
/// The registry lists a process for a while after it has died or frozen, so they are asked.
class NameConflicts {
 public:
  NameConflicts(VolumeCore& volume, const std::string& name, const ShareOptions& options)
      : volume_(&volume), name_(&name), options_(&options) {}

  /// Refuses `newcomer` while all ranks of the current run answer.
  void check_name(const record::MemberT& newcomer, const Deadline& deadline);
  /// Refuses to open a new run while `claimant`, of the same rank in a run that still lacks ranks,
  /// answers: nothing would tell which of the two jobs the next rank belongs to.
  void check_rank(const record::MemberT& claimant, const Deadline& deadline);

 private:
  /// If all answer, says where the first runs. A volume may always replace what it shares itself.
  std::optional<std::string> find_alive(std::span<const record::MemberT> members,
                                        const Deadline& deadline);

  VolumeCore* volume_;
  const std::string* name_;
  const ShareOptions* options_;
  std::set<MemberId> silent_;  ///< Members that need not be waited for again.
};

}  // namespace shardwire::engine
