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

/// One try at some plans: it leases, moves and proves, and goes on without a supplier that fails
/// for as long as others hold the same.
class Reading::Round : Immovable {
 public:
  Round(Reading& reading, std::span<const Job> jobs);
  ~Round();

  /// Returns the plans for what the suppliers that failed were to send.
  std::vector<Job> run();
  /// Why the first of them failed.
  [[nodiscard]] const Error& failure() const { return failure_.value(); }

 private:
  /// One supplier of one plan.
  struct Leg {
    const Job* job = nullptr;
    std::size_t number = 0;
    Lease* lease = nullptr;
    datapath::Batch* batch = nullptr;
    std::optional<Verification> verification;
    bool dropped = false;
    std::size_t replies_awaited = 0;
    Clock::time_point heard_at;

    [[nodiscard]] const ReadPlan::Supplier& supplier() const {
      return job->plan->suppliers()[number];
    }
    [[nodiscard]] std::vector<Need> needs() const;
  };
  /// Tagged with the leg, and a number of the request's choosing.
  using Answers = datapath::Replies<std::pair<Leg*, std::size_t>>;
  using TakeReply = std::function<void(Leg&, std::size_t, const net::Reply&)>;

  void lease();
  void bind();
  void ask_for_digests(const Answers& answers);
  void move();
  void gather_digests(const Answers& answers);
  void prove();
  void gather_confirmations(const Answers& answers, std::set<Leg*> awaited);
  void count(Leg& leg);
  std::vector<Job> replacements();

  [[nodiscard]] std::vector<Leg*> standing();
  net::Connection::ReplyHandler expect(const Answers& answers, Leg& leg, std::size_t number = 0);
  void collect(const Answers& answers, Seconds silence_limit, const TakeReply& take);
  /// False if it has to sit one out.
  bool notice_silences(Seconds limit);
  void pulse() const;
  void or_drop(Leg& leg, const std::function<void()>& step);
  bool drops(Leg& leg, const Error& cause);

  Reading& reading_;
  const Deadline& deadline_;
  bool fills_;
  std::deque<Leg> legs_;
  std::unordered_map<const datapath::Batch*, Leg*> leg_of_;
  datapath::Triage triage_;
  std::size_t replies_awaited_ = 0;
  std::vector<Leg*> moved_;
  Report moved_traffic_;
  std::optional<Error> failure_;
};

}  // namespace shardwire::engine
