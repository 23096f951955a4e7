#pragma once

#include <memory>
#include <optional>

#include "engine/records/share_view.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// The keys for which a subscription last chose its parts.
class PublishedKeys {
 public:
  /// Calls `choose` with the run's keys, if they are others.
  void follow(const TrainingRun& run, bool has_parts,
              const std::function<void(const KeyTypes&)>& choose);

 private:
  std::optional<KeyTypes> keys_;
  RunId run_{};
  std::weak_ptr<const RunLayout> layout_;
};

}  // namespace shardwire::engine
