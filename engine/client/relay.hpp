#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/concurrency/release_signal.hpp"
#include "engine/client/client_core.hpp"
#include "engine/memory/binding.hpp"
#include "engine/read/share_reader.hpp"

namespace shardwire::engine {

/// The fan-out of a subscription that reshares. It fills the destinations in waves, in the order of
/// their keys, and serves each wave to other subscriptions once it is proven.
class Relay : Immovable {
 public:
  Relay(ClientCore& client, std::string name, SubscriptionId reader, Seconds patience);
  ~Relay();

  [[nodiscard]] RelaySelector& relays() { return relays_; }
  [[nodiscard]] MemberId member() const { return state_.member; }
  /// What the destinations of `reader` hold, if a pull of it would change nothing.
  std::optional<RunVersion> held(const ShareReader& reader, bool verified);

  /// Pulls the run version that `reader` has leased. Its parts are sorted by key. `proven` is told
  /// how many are complete, after each wave.
  Report pull(const ShareReader& reader, LeasedPlan leased,
              const std::function<void(std::size_t)>& proven, const ReadOptions& options,
              Clock::time_point planning_since, const Deadline& deadline);
  /// Any thread may ask.
  [[nodiscard]] bool serves(std::span<const std::span<const std::byte>> memory) const;
  /// Lets go of the destinations that its plans hold.
  void forget_plans() { plans_.clear(); }
  /// Returns once no reader can succeed on the destinations.
  void retract(const Deadline& deadline);
  /// The same, but it does not wait. Readers that outlast `patience` turn to other sources.
  void withdraw(Clock::duration patience);
  /// Retracts, and lets go of the destinations until the next pull.
  void release(const Deadline& deadline);

 private:
  void bind(const std::shared_ptr<const Destinations>& destinations, const ShareReader& reader);
  /// Keeps the plans of the waves if they would read from the same sources again.
  void renew_plans(const ShareReader& reader, const std::vector<Member>& relays);
  /// What its readers may ask deltas by. None if its own sources keep no track of changes.
  std::shared_ptr<const datapath::Changes> changes_for(const LeasedPlan& leased,
                                                       const ShareReader& reader);
  void offer(const RunVersion& run_version, bool verified,
             std::shared_ptr<const datapath::Changes> changes);
  void join(std::size_t waves, const Deadline& deadline);
  void record(const Destinations& destinations, const Reading::Sums& sums);
  void serve(std::size_t targets);
  void heartbeat();

  ClientCore& client_;
  std::shared_ptr<VolumeCore> volume_;
  std::string name_;
  Clock::duration patience_;
  SubscriptionId id_;
  RelaySelector relays_;

  std::weak_ptr<const Destinations> bound_;
  const ShareReader* bound_reader_ = nullptr;
  std::shared_ptr<Binding> binding_;
  std::shared_ptr<const datapath::ChangeMap> change_map_;
  std::shared_ptr<const datapath::Changes> changes_;  ///< Of the last pull that succeeded.
  RunVersion changes_of_;
  std::vector<std::size_t> entry_targets_;  ///< The target of each entry of the manifest.
  ManifestId announced_manifest_{};
  std::vector<std::unique_ptr<registry::SharedValue>> announced_lists_;

  std::vector<std::shared_ptr<ReadPlan>> plans_;  ///< By wave.
  std::weak_ptr<const RunLayout> planned_for_;
  std::vector<ManifestPtr> planned_relays_;

  record::RelayT
      state_;  ///< Its member, which also names the publication, is None while there is none.
  std::shared_ptr<const TrackedParts> tracked_;
  std::shared_ptr<WriteGuard> guard_;
  std::size_t entries_served_ = 0;
  Clock::time_point last_heartbeat_;
  ReleaseSignal released_;

  mutable std::mutex mutex_;
  std::weak_ptr<const Binding> served_;
};

}  // namespace shardwire::engine
