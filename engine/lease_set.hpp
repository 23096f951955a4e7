#pragma once

#include <map>
#include <memory>
#include <vector>

#include "endpoint/transfer.hpp"
#include "engine/read_plan.hpp"
#include "net/message.hpp"

namespace shardwire::engine {

/// A reader's leases and reservations for one plan. They end when this is destroyed.
class LeaseSet : Immovable {
 public:
  explicit LeaseSet(endpoint::Endpoint& endpoint) : endpoint_(endpoint) {}
  ~LeaseSet();

  /// Asks each of the plan's suppliers for the puts that the plan reads. True if all agree.
  bool ask_for_puts(const ReadPlan& plan, const Deadline& deadline);
  /// Asks each for `min_version` or later. Returns the highest that any has granted or reserved.
  std::uint64_t ask_for_version(const ReadPlan& plan, std::uint64_t min_version,
                                const Deadline& deadline);
  /// Returns once all reservations are leases, or one has passed `version`, or at the deadline.
  void await_version(std::uint64_t version, const Deadline& deadline);
  void release();

  [[nodiscard]] bool granted() const;
  /// What the last request got from each of the plan's suppliers, in their order.
  [[nodiscard]] std::vector<wire::LeaseStateT> states() const;

  /// The reads that fetch the generation words. Binding them needs the owners; reading does not.
  std::vector<endpoint::Batch*> generation_reads();
  /// After those have run: throws unless every lease lasted.
  void check_generations() const;

 private:
  struct Lease {
    std::shared_ptr<endpoint::Peer> peer;
    std::uint64_t id = 0;
    std::uint64_t member = 0;
    wire::LeaseStateT state;
    endpoint::Block word;
    std::unique_ptr<endpoint::Batch> word_read;
  };
  using MakeRequest = std::function<Bytes(const Lease&, const ReadPlan::Supplier&)>;

  void match(const ReadPlan& plan);
  void ask(const ReadPlan& plan, wire::Verb verb, const MakeRequest& request,
           const Deadline& deadline);

  endpoint::Endpoint& endpoint_;
  std::vector<Lease> leases_;
};

/// A plan whose leases are all granted.
struct LeasedPlan {
  ReadPlan* plan;
  LeaseSet* leases;
};

/// Moves the bytes, then proves that no owner took them back meanwhile.
Report read_leased(endpoint::Endpoint& endpoint, std::span<const LeasedPlan> plans,
                   Clock::time_point planning_since, const Deadline& deadline,
                   const endpoint::Progress& progress);

}  // namespace shardwire::engine
