#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/client_core.hpp"
#include "engine/neighbours.hpp"
#include "engine/reading.hpp"

namespace shardwire::engine {

/// Keeps a plan for some keys of one share, and gets leases on one version for it.
class ShareReader : Immovable {
 public:
  /// The requests' keys start with the share's name.
  ShareReader(ClientCore& client, std::string name, std::vector<Request> requests, bool strict);

  struct Wanted {
    std::uint64_t min_version = 0;
    bool exact = false;
    bool waits_for_ranks = true;  ///< Otherwise a run that is not complete is an error.
    bool waits_for_version = true;
    const AllGather* group = nullptr;
    // For a subscription that reshares:
    Neighbours* neighbours = nullptr;  ///< They stand in where the trainers do not offer a version.
    std::uint64_t own_member = 0;
    std::optional<Edition> held;  ///< It needs no leases for this one.
  };
  /// Returns the version that `leases` then hold; none only if it may not wait for one. `view`, if
  /// given, saves the first look-up.
  std::optional<std::uint64_t> acquire(LeaseSet& leases, const Wanted& wanted, ShareViewPtr view,
                                       const Deadline& deadline);

  // After `acquire`:
  [[nodiscard]] Errand errand(LeaseSet& leases, std::uint64_t version) const;
  [[nodiscard]] const Edition& edition() const { return edition_; }
  [[nodiscard]] const std::vector<std::string>& missing_keys() const { return missing_keys_; }
  /// How much of it went on waiting for the trainers and the group.
  [[nodiscard]] Clock::duration waited() const { return waited_; }

 private:
  class Negotiation;
  /// Returns why not, if the run is diminished and no longer holds all that is asked for.
  std::optional<std::string> plan_for(const Run& run);
  [[nodiscard]] std::string_view key_of(std::size_t request) const;

  ClientCore& client_;
  std::string name_;
  std::vector<Request> requests_;
  bool strict_;

  Run run_;  ///< The one that was planned for.
  Edition edition_;
  Clock::duration waited_{};
  std::vector<std::string> missing_keys_;
  std::shared_ptr<const Destinations> destinations_;
  std::unique_ptr<ReadPlan> plan_;
};

}  // namespace shardwire::engine
