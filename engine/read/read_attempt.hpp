#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "datapath/peers/requests.hpp"
#include "datapath/transfer/transfer.hpp"
#include "engine/read/reading.hpp"
#include "engine/read/verification.hpp"

namespace shardwire::engine {

/// One try at some plans: it leases, moves and proves, and goes on without a source that fails
/// for as long as others hold the same.
class Reading::ReadAttempt : Immovable {
 public:
  ReadAttempt(Reading& reading, std::span<const PendingPlan> plans);
  ~ReadAttempt();

  /// Returns the plans for what the sources that failed were to send.
  std::vector<PendingPlan> run();
  /// Why the first of them failed.
  [[nodiscard]] const Error& failure() const { return failure_.value(); }

 private:
  /// One source of one plan.
  struct SourceRead {
    const PendingPlan* pending = nullptr;
    std::size_t number = 0;
    Lease* lease = nullptr;
    datapath::PeerBatch* batch = nullptr;
    std::optional<Verification> verification;
    bool dropped = false;

    [[nodiscard]] const PlanSource& source() const { return pending->plan->sources()[number]; }
    [[nodiscard]] std::vector<Need> needs() const;
  };
  using Request = datapath::Requests::Request;
  using OnReply = std::function<void(const net::Reply&)>;

  void lease();
  void ask_for_lease(datapath::Requests& requests, SourceRead& read);
  void fetch_places();
  void connect();
  void ask_for_digests(datapath::Requests& requests);
  void move();
  void gather_digests(datapath::Requests& requests);
  void prove();
  void count(SourceRead& read);
  std::vector<PendingPlan> replacements();

  [[nodiscard]] std::vector<SourceRead*> remaining();
  /// A failure or a silence then drops the source, if a replica can take over.
  Request for_source(SourceRead& read, Request request, OnReply on_reply);
  void heartbeat() const;
  void or_drop(SourceRead& read, const std::function<void()>& step);
  /// Drops the source if a replica holds its part. If none does, a failure throws.
  bool drops(SourceRead& read, const datapath::SourceFailure& failure);

  Reading& reading_;
  const Deadline& deadline_;
  bool fills_;
  std::deque<SourceRead> reads_;
  std::unordered_map<const datapath::PeerBatch*, SourceRead*> read_of_;
  datapath::DataPath& data_path_ = reading_.context_.data_path;
  datapath::Failover failover_;
  std::vector<SourceRead*> moved_;
  Report moved_traffic_;
  std::optional<Error> failure_;
};

}  // namespace shardwire::engine
