#include "engine/catalog/pulls.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "engine/records/record_keys.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

/// A share remembers the last pull of this many subscriptions, which may have closed since.
constexpr std::int64_t kPullsKept = 32768;
constexpr Seconds kPruningLimit{10};
constexpr std::uint64_t kRecordsPerPruning = 256;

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
  if (held_ && held_since_ != 0) {
    const record::PulledT last{.version = held_->version, .held_since = held_since_};
    closing.writes = {{record_keys::pulled(name_, held_->run, reader_), net::encode(last), true}};
  }
  announcer_.send(std::move(closing));
}

/// The record is durable, so that a survey shows what a reader that has gone had pulled.
void PullRecords::hold(const RunVersion& run_version) {
  if (held_ && held_->run != run_version.run) lose();
  held_ = run_version;
  const auto result = announcer_.send(
      {.writes = {{record_keys::pulled(name_, run_version.run, reader_),
                   net::encode(record::PulledT{.version = run_version.version}), true}}});
  held_since_ = result && announcer_.is_up_to_date() ? result->revision : 0;
  if (std::exchange(recorded_run_, run_version.run) == run_version.run ||
      !announcer_.is_up_to_date())
    return;
  try {
    const InterruptScope uninterruptible([] { return false; });
    directory_->prune(record_keys::pulls(name_), kPullsKept, kRecordsPerPruning,
                      Deadline(kPruningLimit));
  } catch (const Error& error) {
    log(LogLevel::Debug, error.what());
  }
}

void PullRecords::lose() {
  const auto held = std::exchange(held_, {});
  if (!held) return;
  announcer_.send(
      {.writes = {{record_keys::pulled(name_, held->run, reader_),
                   net::encode(record::PulledT{.version = held->version, .lost = true}), true}}});
}

void await_pulls(registry::Directory& directory, const std::string& name, RunId run,
                 const registry::Result& since, std::int64_t readers, std::uint64_t version,
                 const Deadline& deadline) {
  if (readers < 0) invalid("readers cannot be {}", readers);
  if (readers > kPullsKept) {
    fail(ErrorCode::LimitExceeded, "at most {} readers are counted, not {}", kPullsKept, readers);
  }
  // Each read brings only the pulls that are new, and who is open only once that can matter.
  registry::Result seen{.revision = since.revision, .epoch = since.epoch};
  std::map<std::string, Holding> locations;
  std::uint64_t start = 0;
  while (true) {
    const bool enough = std::ssize(locations) >= readers;
    const std::vector<registry::Range> reads = {
        {record_keys::pulls(name, run), true, seen.revision},
        {.key = record_keys::readers(name), .count_only = !enough}};
    seen = directory.transact({.reads = reads, .epoch = seen.epoch}, deadline);
    if (start == 0) start = seen.revision;
    for (const registry::Record& record : seen.ranges.front().records) {
      if (record.revision <= since.revision) continue;  // Restored after a restart.
      const auto pulled = net::decode<record::PulledT>(record.value);
      if (pulled.version >= version && !pulled.lost) {
        locations[record_keys::reader_in(record.key)] =
            pulled.held_since != 0 ? Holding{pulled.held_since, record.revision}
                                   : Holding{record.revision};
      } else {
        locations.erase(record_keys::reader_in(record.key));
      }
    }
    if (!enough && std::ssize(locations) >= readers) continue;
    const std::int64_t holding =
        enough ? most_at_once(locations, seen.ranges.back().records, start)
               : std::min<std::int64_t>(std::ssize(locations),
                                        static_cast<std::int64_t>(seen.ranges.back().count));
    if (holding >= readers) return;
    directory.await_change(reads, seen, deadline);
    deadline.check(fmt::format("waiting for readers: {} of {} are open and hold version {} of '{}'",
                               holding, readers, version, name));
  }
}

}  // namespace shardwire::engine
