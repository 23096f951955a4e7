#pragma once

#include <deque>
#include <optional>
#include <unordered_map>
#include <vector>

#include "datapath/peers/replies.hpp"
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
    std::size_t replies_awaited = 0;
    Clock::time_point heard_at;

    [[nodiscard]] const PlanSource& source() const { return pending->plan->sources()[number]; }
    [[nodiscard]] std::vector<Need> needs() const;
  };
  /// Tagged with the leg, and a number of the request's choosing.
  using Answers = datapath::Replies<std::pair<SourceRead*, std::size_t>>;
  using TakeReply = std::function<void(SourceRead&, std::size_t, const net::Reply&)>;

  void lease();
  void bind();
  void ask_for_digests(const Answers& answers);
  void move();
  void gather_digests(const Answers& answers);
  void prove();
  void gather_confirmations(const Answers& answers, std::set<SourceRead*> awaited);
  void count(SourceRead& read);
  std::vector<PendingPlan> replacements();

  [[nodiscard]] std::vector<SourceRead*> remaining();
  net::Connection::ReplyHandler expect(const Answers& answers, SourceRead& read,
                                       std::size_t number = 0);
  void collect(const Answers& answers, Seconds silence_limit, const TakeReply& take);
  /// False if it has to sit one out.
  bool notice_silences(Seconds limit);
  void heartbeat() const;
  void or_drop(SourceRead& read, const std::function<void()>& step);
  bool drops(SourceRead& read, const Error& cause);

  Reading& reading_;
  const Deadline& deadline_;
  bool fills_;
  std::deque<SourceRead> reads_;
  std::unordered_map<const datapath::PeerBatch*, SourceRead*> read_of_;
  datapath::Triage triage_;
  std::size_t replies_awaited_ = 0;
  std::vector<SourceRead*> moved_;
  Report moved_traffic_;
  std::optional<Error> failure_;
};

}  // namespace shardwire::engine
