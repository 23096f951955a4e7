#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/records/share_view.hpp"

// Which of a run's keys each destination reads.
namespace shardwire::engine {

/// Keys here come without the share's name.
struct WantedKey {
  std::string key;
  /// Read in turn if the run lacks `key`: that of a tied destination, or the part's own fallback.
  std::vector<std::string> fallbacks;
  bool whole_layer = false;
};

/// The run's own name for each: the same, else one that differs only by wrappers, else a fallback
/// if those are allowed. Empty where there is none.
std::vector<std::string> match_keys(const TrainingRun& run, std::span<const WantedKey> wanted,
                                    bool falls_back);

/// The run's keys that are not among `source_keys`, nor the same memory as one of them.
std::vector<std::string> unread_keys(const TrainingRun& run,
                                     std::span<const std::string> source_keys);

/// Refuses to leave out a tensor, such as a bias or a scale, of a layer that is read as a whole.
void check_layers_are_whole(std::span<const WantedKey> wanted,
                            std::span<const std::string> source_keys,
                            const std::vector<std::string>& unread);

/// Says which keys the run lacks, and what it has instead.
std::string describe_missing(const TrainingRun& run, std::span<const std::string> source_keys,
                             const std::vector<std::string>& missing);

}  // namespace shardwire::engine
