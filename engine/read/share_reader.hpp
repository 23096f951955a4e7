#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/catalog/key_match.hpp"
#include "engine/memory/staged_parts.hpp"
#include "engine/memory/views.hpp"
#include "engine/read/group.hpp"
#include "engine/read/read_context.hpp"
#include "engine/read/reading.hpp"
#include "engine/read/relay_selector.hpp"

namespace shardwire::engine {

/// Keeps a plan for some keys of one share, and gets leases on one version for it.
class ShareReader : Immovable {
 public:
  /// The requests' keys start with the share's name.
  ShareReader(ReadContext& context, std::string name, std::vector<Request> requests);
  /// For a subscription, whose keys do not.
  ShareReader(ReadContext& context, std::string name, bool strict, StagedParts::Rules rules);

  /// Gives a subscription other destinations. If they are refused, it keeps those that it has.
  void set_parts(std::vector<Part> parts);
  [[nodiscard]] const std::vector<Part>& parts() const { return parts_; }
  [[nodiscard]] const GpuParts& gpu_parts() const { return gpu_parts_; }

  struct Wanted {
    std::uint64_t min_version = 0;
    bool exact = false;
    bool waits_for_ranks = true;  ///< Otherwise a run that is not complete is an error.
    bool waits_for_version = true;
    bool is_poll = false;                ///< A version that is not ready is then a Timeout.
    std::optional<Deadline> planned_by;  ///< If that may take longer than the waiting.
    std::optional<RunVersion> newer_than;
    Group group;
    /// Called before planning for a run. It may call `set_parts`.
    std::function<void(const TrainingRun&)> choose_parts;
    // For a subscription that reshares:
    RelaySelector* relays = nullptr;  ///< They stand in where the trainers do not offer a version.
    MemberId own_member{};
    std::optional<RunVersion> held;  ///< It needs no leases for this one.
  };
  /// Returns the version that `leases` then hold; none only if it may not wait for one. `view`, if
  /// given, saves the first look-up.
  std::optional<std::uint64_t> acquire(LeaseSet& leases, const Wanted& wanted, ShareViewPtr view,
                                       const Deadline& deadline);

  // After `acquire`:
  [[nodiscard]] LeasedPlan leased_plan(LeaseSet& leases, std::uint64_t version) const;
  /// False if relays stand in for them, or the version is one that needed no leases.
  [[nodiscard]] bool has_leased_trainers(const LeaseSet& leases) const;
  /// If there are any, the plan is for their parts.
  [[nodiscard]] const StagedParts* staged() const { return staged_.get(); }
  [[nodiscard]] const auto& shared_staged() const { return staged_; }
  /// Those that the plan fills.
  [[nodiscard]] const std::vector<Part>& parts_read() const {
    return staged_ ? staged_->parts() : parts_;
  }
  /// For `Reading::Waves`, with a wave for each of their groups.
  [[nodiscard]] auto& group_plans() { return group_plans_; }
  [[nodiscard]] const std::shared_ptr<const RunLayout>& layout() const { return run_.layout; }
  [[nodiscard]] const RunVersion& run_version() const { return run_version_; }
  [[nodiscard]] const std::vector<std::string>& missing_keys() const { return missing_keys_; }
  [[nodiscard]] const std::vector<std::string>& unread_keys() const { return unread_keys_; }
  /// Also after a failure: whether the last look-up found that no trainer has ever used the name.
  [[nodiscard]] bool name_is_unknown() const { return name_is_unknown_; }
  /// How much of it went on waiting for the trainers and the group.
  [[nodiscard]] Clock::duration waited() const { return waited_; }

 private:
  class Negotiation;
  /// Returns why not, if the run is short of ranks and no longer holds all that is asked for.
  std::optional<std::string> plan_for(const TrainingRun& run, const Wanted& wanted,
                                      const Deadline& deadline);
  /// Returns where each of the destinations' targets lies, given that of each request.
  std::vector<Located> prepare_destinations(std::vector<Located> located);
  /// The run's key for each request, or an empty one.
  [[nodiscard]] std::vector<std::string> source_keys_in(const TrainingRun& run) const;
  [[nodiscard]] std::vector<Located> locate_keys(const TrainingRun& run,
                                                 const std::vector<std::string>& source_keys,
                                                 const Deadline& deadline) const;
  void check_keys(const TrainingRun& run, const std::vector<std::string>& source_keys,
                  const std::vector<std::string>& missing);

  ReadContext& context_;
  std::string name_;
  std::vector<Part> parts_;
  GpuParts gpu_parts_;
  StagedParts::Rules rules_;
  std::vector<Request> requests_;
  std::vector<WantedKey> keys_;
  bool strict_ = true;
  bool is_subscription_ = false;

  TrainingRun run_;  ///< The one that was planned for.
  RunVersion run_version_;
  Clock::duration waited_{};
  bool name_is_unknown_ = false;
  std::vector<std::string> source_keys_;
  std::vector<Located> located_;
  std::vector<std::string> missing_keys_;
  std::vector<std::string> unread_keys_;
  std::unique_ptr<Replicas> replicas_;
  std::shared_ptr<const Destinations> destinations_;
  std::shared_ptr<const StagedParts> staged_;
  std::unique_ptr<ReadPlan> plan_;
  std::vector<std::shared_ptr<ReadPlan>> group_plans_;
};

}  // namespace shardwire::engine
