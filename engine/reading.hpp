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

#include "engine/lease_set.hpp"

namespace shardwire::engine {

using Suppliers = std::set<SupplierId>;

/// A plan whose leases are granted, and where else its version can be had.
struct Errand {
  ReadPlan* plan = nullptr;
  LeaseSet* leases = nullptr;
  std::uint64_t version = 0;  ///< Of a share.
  /// The shards of a target's key in this very version. It need not leave out those to `avoid`.
  std::function<std::vector<Holder>(std::size_t target, const Suppliers& avoid)> holders;
};

/// The part of a read that moves bytes.
///
/// What a supplier has sent counts only once its generation word is found unchanged afterwards. If
/// it fails before that, all of its pieces are read again from replicas, and the others' are kept.
class Reading : Immovable {
 public:
  Reading(ClientCore& client, std::span<const Errand> errands, const ReadOptions& options,
          Clock::time_point planning_since, const Deadline& deadline);

  /// Checks the ties, and then fills all destinations.
  Report run();

 private:
  class Round;
  struct Job {
    const Errand* errand = nullptr;
    ReadPlan* plan = nullptr;
    std::shared_ptr<ReadPlan> made;  ///< The same, if it is not the errand's.
  };

  void check_ties(const Errand& errand);
  void finish(std::vector<Job> jobs);
  /// A plan that does without the suppliers that have failed, and without those `also` named.
  Job plan(const Errand& errand, ReadPlan::Purpose purpose, std::span<const Need> needs,
           const Suppliers& also = {});
  void add_traffic(const Report& round);
  Report report();

  ClientCore& client_;
  std::span<const Errand> errands_;
  const ReadOptions& options_;
  const Deadline& deadline_;
  Clock::time_point planning_since_;
  std::optional<Clock::time_point> filling_since_;

  Suppliers failed_;
  Suppliers silent_;  ///< These may only be slow, so they remain as a last resort.
  std::optional<Error> first_failure_;
  bool touched_ = false;
  std::uint64_t total_bytes_ = 0;
  std::uint64_t proven_bytes_ = 0;
  std::map<std::size_t, std::uint64_t> sums_;  ///< By target.
  std::map<std::tuple<std::string, std::string, std::string>, SourceTraffic> traffic_;
  std::uint64_t staging_bytes_ = 0;
  std::uint64_t failovers_ = 0;
};

}  // namespace shardwire::engine
