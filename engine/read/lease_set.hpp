#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "datapath/peers/requests.hpp"
#include "engine/read/read_plan.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {

/// A lease or a reservation at one source. It ends when this is destroyed.
class Lease : Immovable {
 public:
  Lease(datapath::DataPath& data_path, const PlanSource& source);
  ~Lease();

  [[nodiscard]] LeaseId id() const { return id_; }
  [[nodiscard]] const std::shared_ptr<datapath::Peer>& peer() const { return peer_; }
  /// From the last reply.
  [[nodiscard]] const wire::LeaseStateT& state() const { return state_; }
  /// Whether all that a plan reads from the source is held, at `version` if it is of a share.
  [[nodiscard]] bool covers(const PlanSource& source, std::uint64_t version) const;

  /// How many versions a delta from `base` would span, if the source can send one.
  [[nodiscard]] std::optional<std::uint32_t> versions_since(std::uint64_t base) const;

  /// False while the source is a worker that has yet to receive some of that.
  [[nodiscard]] bool has_arrived(const PlanSource& source) const {
    return !state_.arriving || state_.entries >= source.entries_needed;
  }

  /// The request for the source's puts on top of those it holds, or for `min_version` or later. A
  /// worker that it holds already replies once all has arrived, or with a heartbeat. A reader
  /// that is only waiting gives the `silence_limit` after which the owner need not wait for it.
  datapath::Requests::Request request(const PlanSource& source, std::uint64_t min_version,
                                      Seconds silence_limit = {});
  /// Takes the reply to that, or throws its error.
  void accept(const net::Reply& reply);

  /// The read of its generation word. Binding it needs the owner; running it does not.
  datapath::PeerBatch& generation_read();
  /// After that has run: throws unless the lease has lasted.
  void check_generation() const;

 private:
  friend class LeaseSet;

  datapath::DataPath& data_path_;
  std::shared_ptr<datapath::Peer> peer_;
  LeaseId id_;
  MemberId member_;
  bool copies_only_ = true;  ///< Of every source that it was asked for.
  std::set<PublicationId> publications_;
  wire::LeaseStateT state_;
  datapath::Block word_;
  std::unique_ptr<datapath::PeerBatch> word_read_;
};

/// A reader's leases and reservations on one version.
class LeaseSet : Immovable {
 public:
  explicit LeaseSet(ReadContext& context) : context_(context) {}
  ~LeaseSet();

  /// Asks those of the plan's sources that are new where their entries lie, and connects to them,
  /// all at once. So no trainer waits for that under a lease. Returns the silence of one; any other
  /// failure is left for `ask` and the read to find.
  std::optional<datapath::SourceFailure> connect(ReadPlan& plan, Seconds answer_limit,
                                                 const Deadline& deadline);
  /// Asks each of the plan's sources for its puts, or for `min_version` or later, and keeps only
  /// those leases. Returns a failure that a new plan may avoid: a source that is newly lost, or
  /// is silent for `answer_limit`. Throws any other.
  std::optional<datapath::SourceFailure> ask(const ReadPlan& plan, std::uint64_t min_version,
                                             Seconds answer_limit, const Deadline& deadline);
  /// The highest version that any source has granted or reserved.
  [[nodiscard]] std::uint64_t highest_version() const;
  /// Turns leases on puts into reservations, so that the next attempt cannot miss there.
  void reserve_puts();

  /// Returns once all reservations are leases, or one has passed `version`, or at the deadline.
  void await_version(std::uint64_t version, const Deadline& deadline);
  /// From now on the owners are told that this reader is only waiting, until `begin_read`.
  void begin_waiting() { silence_limit_ = context_.failover_after; }
  void begin_read();
  void release() { leases_.clear(); }
  void replace_with(LeaseSet& other) { leases_ = std::exchange(other.leases_, {}); }

  /// A new one has yet to be asked for.
  Lease& at(const PlanSource& source);
  [[nodiscard]] const std::map<SourceId, Lease>& all() const { return leases_; }
  [[nodiscard]] bool holds(SourceId source) const;
  [[nodiscard]] bool granted() const;
  [[nodiscard]] bool has_delta_from(std::uint64_t base) const;
  [[nodiscard]] bool holds_none() const;

 private:
  [[nodiscard]] Clock::time_point may_work_until(Seconds answer_limit) const;

  ReadContext& context_;
  std::map<SourceId, Lease> leases_;
  Clock::duration waited_{};  ///< For volumes to answer and to grant, over all rounds.
  std::set<VolumeId> lost_;
  Seconds silence_limit_{};
};

}  // namespace shardwire::engine
