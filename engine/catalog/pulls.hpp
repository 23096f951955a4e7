#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "engine/catalog/announcer.hpp"
#include "engine/records/share_view.hpp"
#include "engine/records_generated.h"

// How trainers learn which versions the subscriptions hold.
namespace shardwire::engine {

/// A subscription's records, which say that it is open and what it holds.
class PullRecords : Immovable {
 public:
  PullRecords(std::shared_ptr<registry::Directory> directory, std::string name,
              SubscriptionId reader, VolumeId client, const std::string& reshares_at);
  ~PullRecords();

  /// Neither of these fails, or waits long for the registry.
  void hold(const RunVersion& run_version);
  void lose();

 private:
  void write(RunId run, const record::PulledT& pulled);

  std::shared_ptr<registry::Directory> directory_;
  Announcer announcer_;
  std::string name_;
  SubscriptionId reader_;
  RunId run_{};
  std::optional<record::PulledT> last_;  ///< What its record says, with `held_since` filled in.
};

/// Waits until `readers` subscriptions are open at once, and hold `version` of `run` or a later
/// one. Pulls from before `since` do not count: a named run may have restarted from an earlier
/// version.
void await_pulls(registry::Directory& directory, const std::string& name, RunId run,
                 const registry::Result& since, std::int64_t readers, std::uint64_t version,
                 const Deadline& deadline);

}  // namespace shardwire::engine
