#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "engine/read/lease_set.hpp"
#include "engine/read/replicas.hpp"

namespace shardwire::engine {

using SourceIds = std::set<SourceId>;

/// A plan whose leases are granted, and where else its version can be had.
struct LeasedPlan {
  ReadPlan* plan = nullptr;
  LeaseSet* leases = nullptr;
  std::uint64_t version = 0;  ///< Of a share.
  /// The shards of a target's key in this very version. It need not leave out those to `avoid`.
  std::function<std::vector<Located>(std::size_t target, const SourceIds& avoid)> locate;
  const Replicas* replicas = nullptr;  ///< To be compared first, if any.
  /// The version that the destinations should hold. Sources that can do so send only a delta.
  std::optional<std::uint64_t> base{};
  std::uint64_t version_tag = 0;              ///< Tells this version from those of other runs too.
  const datapath::Changes* marked = nullptr;  ///< Where the deltas' writes are to be marked.
};

/// The part of a read that moves bytes.
///
/// What a source has sent counts only once its generation word is found unchanged afterwards. If
/// it fails before that, all of its pieces are read again from replicas, and the others' are kept.
class Reading : Immovable {
 public:
  Reading(ReadContext& context, std::span<const LeasedPlan> leased_plans,
          const ReadOptions& options, Clock::time_point planning_since, const Deadline& deadline);

  /// Digests by target.
  using Sums = std::map<std::size_t, std::uint64_t>;
  /// Consecutive targets that are planned, moved and proven together.
  struct Waves {
    std::vector<std::size_t> ends;
    /// One for each, from an earlier pull with the same sources, or none. They are filled in.
    std::vector<std::shared_ptr<ReadPlan>>* plans = nullptr;
    /// Called after each, with its end, and its digests if it was verified.
    std::function<void(std::size_t, const Sums&)> proven;
    /// Called often while the read gets on, or waits for a source that it can do without.
    std::function<void()> heartbeat;
  };

  /// Refuses replicas that differ. Where one view is to receive keys that are not one tensor at the
  /// source, reads both and refuses them if they differ. Writes to no destination.
  void check_sources();
  /// Does that, and then fills all destinations.
  Report run();
  /// For destinations that should hold the version already: it counts no write to them.
  Report repair();
  /// Fills those of the only leased plan, from whichever of its locations are best at the time.
  Report run(const Waves& waves);

 private:
  class ReadAttempt;
  struct PendingPlan {
    const LeasedPlan* leased = nullptr;
    ReadPlan* plan = nullptr;
    std::shared_ptr<ReadPlan> made;  ///< The same, if it is not the leased plan's.
  };

  void finish(std::vector<PendingPlan> plans);
  /// A plan that does without the sources that have failed, and without those `also` named.
  PendingPlan plan(const LeasedPlan& leased, ReadPlan::Purpose purpose, std::span<const Need> needs,
                   const SourceIds& also = {});
  void add_traffic(const Report& attempt);
  Report report();

  ReadContext& context_;
  std::span<const LeasedPlan> leased_plans_;
  const ReadOptions& options_;
  const Deadline& deadline_;
  Clock::time_point planning_since_;
  std::optional<Clock::time_point> filling_since_;

  SourceIds failed_;
  SourceIds silent_;  ///< These may only be slow, so they remain as a last resort.
  std::optional<Error> first_failure_;
  bool touched_ = false;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t proven_bytes_ = 0;
  Sums sums_;
  std::function<void()> heartbeat_;
  std::map<std::tuple<std::string, std::string, std::string>, SourceTraffic> traffic_;
  std::uint64_t staging_bytes_ = 0;
  std::uint64_t failovers_ = 0;
};

}  // namespace shardwire::engine
