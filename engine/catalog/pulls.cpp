#include "engine/catalog/pulls.hpp"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/random.hpp"
#include "engine/records/record_keys.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

/// A share remembers the last pull of this many subscriptions, which may have closed since.
constexpr std::int64_t kPullsKept = 32768;
constexpr Seconds kSweepLimit{0.25};
constexpr Seconds kPruningLimit{10};
/// One new subscription in so many, by chance, sweeps or prunes.
constexpr std::uint64_t kSubscriptionsPerSweep = 16;
constexpr std::uint64_t kSubscriptionsPerPruning = 256;

/// The revisions between which a subscription held a version. None is its end until it has closed.
struct Holding {
  std::uint64_t from = 0;
  std::optional<std::uint64_t> until;
};

/// The most that held the version at once, at any time from `start` on. A worker that closes right
/// after its last pull therefore counts, though it was never seen open.
std::int64_t most_at_once(const std::map<std::string, Holding>& holdings,
                          const std::vector<registry::Record>& open, std::uint64_t start) {
  std::vector<std::pair<std::uint64_t, int>> changes;
  for (const registry::Record& record : open) {
    const auto holding = holdings.find(record_keys::reader_in(record.key));
    if (holding != holdings.end()) changes.emplace_back(holding->second.from, 1);
  }
  for (const auto& [reader, holding] : holdings) {
    if (holding.until <= start) continue;
    changes.insert(changes.end(), {{holding.from, 1}, {holding.until.value(), -1}});
  }
  std::ranges::sort(changes);
  std::int64_t most = 0;
  for (std::int64_t now = 0; const auto& [revision, change] : changes)
    most = std::max(most, now += change);
  return most;
}

/// Keeps the range that every wait reads short. A wait that is in progress sees the mark, and finds
/// these among the closed ones.
void sweep_closed(registry::Directory& directory, const std::string& name, RunId run,
                  const Deadline& deadline) {
  registry::Result recent =
      directory.transact({.reads = {{record_keys::recent_pulls(name, run)}}}, deadline);
  registry::Transaction sweep{.writes = {{record_keys::pulls_swept(name, run), {}, true}}};
  for (registry::Record& record : recent.ranges.front().records) {
    if (net::decode<record::PulledT>(record.value).held_since == 0) continue;
    sweep.erases.push_back({std::move(record.key), false});
  }
  if (!sweep.erases.empty()) directory.transact(std::move(sweep), deadline);
}

}  // namespace

PullRecords::PullRecords(std::shared_ptr<registry::Directory> directory, std::string name,
                         SubscriptionId reader, VolumeId client, const std::string& reshares_at)
    : directory_(std::move(directory)),
      announcer_(*directory_),
      name_(std::move(name)),
      reader_(reader) {
  announce_process(*directory_, record_keys::reader(name_, reader_), client, reshares_at);
}

PullRecords::~PullRecords() {
  registry::Transaction closing{.erases = {{record_keys::reader(name_, reader_), false}}};
  if (last_) {
    const std::string recent = record_keys::pulled(name_, run_, reader_);
    const Bytes value = net::encode(*last_);
    closing.writes = {{record_keys::closed_pulls(name_, run_) + format_id(reader_), value, true}};
    if (last_->held_since != 0) {
      closing.writes.push_back({recent, value, true});
    } else {
      closing.erases.push_back({recent, false});
    }
  }
  announcer_.send(std::move(closing));
}

/// The record is durable, so that a survey shows what a reader that has gone had pulled.
void PullRecords::write(RunId run, const record::PulledT& pulled) {
  run_ = run;
  last_ = pulled;
  const auto result = announcer_.send(
      {.writes = {{record_keys::pulled(name_, run, reader_), net::encode(pulled), true}}});
  if (result && announcer_.is_up_to_date() && !pulled.lost) last_->held_since = result->revision;
}

void PullRecords::hold(const RunVersion& run_version) {
  const bool new_record = !last_ || run_ != run_version.run;
  if (new_record) lose();
  write(run_version.run, {.version = run_version.version});
  const std::uint64_t chance = mix_bits(random_id());
  if (!new_record || !announcer_.is_up_to_date() || chance % kSubscriptionsPerSweep != 0) return;
  try {
    const InterruptScope uninterruptible([] { return false; });
    const bool prunes = chance % kSubscriptionsPerPruning == 0;
    const Deadline deadline(prunes ? kPruningLimit : kSweepLimit);
    sweep_closed(*directory_, name_, run_, deadline);
    if (prunes) directory_->prune(record_keys::pulls(name_), kPullsKept, deadline);
  } catch (const Error& error) {
    log(LogLevel::Debug, error.what());
  }
}

void PullRecords::lose() {
  if (last_ && !last_->lost) write(run_, {.version = last_->version, .lost = true});
}

void await_pulls(registry::Directory& directory, const std::string& name, RunId run,
                 const registry::Result& since, std::int64_t readers, std::uint64_t version,
                 const Deadline& deadline) {
  if (readers < 0) invalid("readers cannot be {}", readers);
  if (readers > kPullsKept) {
    fail(ErrorCode::LimitExceeded, "at most {} readers are counted, not {}", kPullsKept, readers);
  }
  std::map<std::string, Holding> holdings;
  const auto note = [&](const registry::RangeResult& range) {
    for (const registry::Record& record : range.records) {
      if (record.revision <= since.revision) continue;  // Restored after a restart.
      const auto pulled = net::decode<record::PulledT>(record.value);
      if (pulled.version >= version && !pulled.lost) {
        holdings[record_keys::reader_in(record.key)] =
            pulled.held_since != 0 ? Holding{pulled.held_since, record.revision}
                                   : Holding{record.revision};
      } else {
        holdings.erase(record_keys::reader_in(record.key));
      }
    }
  };
  // Each read brings only the pulls that are new, and who is open only once that can matter.
  registry::Result seen{.revision = since.revision, .epoch = since.epoch};
  std::uint64_t start = 0;
  // The last read before a sweep that may have taken records which this wait has not seen.
  std::optional<registry::Result> swept_after;
  while (true) {
    const bool enough = std::ssize(holdings) >= readers;
    const std::vector<registry::Range> reads = {
        {record_keys::recent_pulls(name, run), true, seen.revision},
        {record_keys::pulls_swept(name, run), false, seen.revision},
        {.key = record_keys::readers(name), .count_only = !enough}};
    const registry::Result before{.revision = seen.revision, .epoch = seen.epoch};
    seen = directory.transact({.reads = reads, .epoch = seen.epoch}, deadline);
    if (start == 0) {
      start = seen.revision;
    } else if (!swept_after && !seen.ranges[1].records.empty()) {
      swept_after = before;
    }
    note(seen.ranges.front());
    if (!enough && std::ssize(holdings) >= readers) continue;
    const std::int64_t holding =
        enough ? most_at_once(holdings, seen.ranges.back().records, start)
               : std::min<std::int64_t>(std::ssize(holdings),
                                        static_cast<std::int64_t>(seen.ranges.back().count));
    if (holding >= readers) return;
    if (const auto last = std::exchange(swept_after, {})) {
      const registry::Range closed{record_keys::closed_pulls(name, run), true, last->revision};
      note(directory.transact({.reads = {closed}, .epoch = last->epoch}, deadline).ranges.front());
      continue;
    }
    directory.await_change(reads, seen, deadline);
    deadline.check(fmt::format("waiting for readers: {} of {} are open and hold version {} of '{}'",
                               holding, readers, version, name));
  }
}

}  // namespace shardwire::engine
