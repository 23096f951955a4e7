#include "registry/directory.hpp"

#include <algorithm>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "core/fail.hpp"
#include "core/random.hpp"

namespace shardwire::registry {
namespace {

constexpr std::chrono::seconds kLongestWait{30};
/// A large range changes in bursts, and each waiter would read it again for every change.
constexpr std::uint64_t kLargeRange = 32;
constexpr Seconds kPausePerRecord{50e-6};
constexpr Seconds kLongestPauseAfterChange{0.2};

using Replies = Mailbox<std::pair<std::optional<Error>, Result>>;

std::shared_ptr<Replies> start(Directory& directory, Transaction transaction) {
  auto replies = std::make_shared<Replies>();
  if (transaction.patient) transaction.caller = replies;
  directory.submit(std::move(transaction),
                   [weak = std::weak_ptr(replies)](std::optional<Error> error, Result result) {
                     if (const auto to = weak.lock())
                       to->push({std::move(error), std::move(result)});
                   });
  return replies;
}

}  // namespace

Result Directory::transact(Transaction transaction, const Deadline& deadline,
                           const std::function<void()>& submitted) {
  return transactions_.measure([&] {
    const auto replies = start(*this, std::move(transaction));
    if (submitted) submitted();
    auto reply = replies->try_pop(deadline);
    if (!reply) {
      if (const auto error = trouble()) throw in_context("no registry until the deadline", *error);
      deadline.fail_timeout("waiting for the registry at " + address());
    }
    if (reply->first) throw Error(*reply->first);
    return std::move(reply->second);
  });
}

void Directory::read_out(MetricList& list) const {
  list.counter("registry_requests", "Requests to the registry, waits included.", requests());
  list.gauge("registry_away", "1 while the registry cannot be reached.", trouble() ? 1 : 0);
  list.calls("registry", transactions_);
}

void Directory::await_change(std::vector<Range> reads, const Result& seen,
                             const Deadline& deadline) {
  std::uint64_t records = 0;
  for (std::size_t i = 0; i < reads.size(); ++i) {
    reads[i].revision = seen.revision;
    reads[i].known_count = seen.ranges.at(i).count;
    reads[i].count_only = true;
    records += reads[i].known_count;
  }
  const auto wait = std::min<Clock::duration>(deadline.remaining(), kLongestWait);
  const std::uint64_t wait_id = random_id();
  try {
    // A failure ends the wait too: the caller's next read reports it.
    start(*this, {.reads = std::move(reads), .epoch = seen.epoch, .wait = wait, .wait_id = wait_id})
        ->try_pop(deadline);
  } catch (const Error&) {
    post({.wait_id = wait_id});
    throw;
  }
  if (records < kLargeRange) return;
  deadline.sleep(std::min({kPausePerRecord * static_cast<double>(records), kLongestPauseAfterChange,
                           Seconds(deadline.remaining()) / 2}));
}

void Directory::prune(const std::string& prefix, std::size_t count, const Deadline& deadline) {
  const Range all{.key = prefix, .count_only = true, .upper_bound = true};
  if (transact({.reads = {all}}, deadline).ranges.front().count <= count) return;
  std::vector<Record> oldest =
      std::move(transact({.reads = {{prefix}}}, deadline).ranges.front().records);
  if (oldest.size() <= count) return;
  std::ranges::sort(oldest, {}, &Record::revision);
  oldest.resize(oldest.size() - count);
  Transaction pruning;
  for (Record& record : oldest) pruning.erases.push_back({std::move(record.key), false});
  transact(std::move(pruning), deadline);
}

}  // namespace shardwire::registry
