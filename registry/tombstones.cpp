#include "registry/tombstones.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/random.hpp"

namespace shardwire::registry {
namespace {

/// For holders that are on their way back, or have yet to find a registry that has restarted.
constexpr std::size_t kFewestTombstones = 1024;
constexpr std::uint64_t kTombstonesPerPruning = 64;

std::vector<Range> both_records(bool count_only) {
  return {{.key = std::string(kHolders), .count_only = count_only},
          {.key = std::string(kPresentHolders), .count_only = count_only}};
}

std::vector<Record> absent_holders(Directory& directory, const Deadline& deadline) {
  Result result = directory.transact({.reads = both_records(false)}, deadline);
  std::set<std::string> present;
  for (const Record& record : result.ranges.at(1).records) {
    present.insert(record.key.substr(kPresentHolders.size()));
  }
  std::vector<Record> absent = std::move(result.ranges.at(0).records);
  std::erase_if(absent, [&](const Record& holder) {
    return present.contains(holder.key.substr(kHolders.size()));
  });
  return absent;
}

void prune_tombstones(Directory& directory, const Tombstone& newest, const Bytes& epoch,
                      const Deadline& deadline) {
  Range all{.key = std::string(kTombstones), .count_only = true};
  const std::size_t most = newest.absent_holders.empty() ? kFewestTombstones : kMostTombstones;
  if (directory.transact({.reads = {all}}, deadline).ranges.at(0).count <= most) return;
  all.count_only = false;
  std::vector<Record> oldest =
      std::move(directory.transact({.reads = {all}}, deadline).ranges.at(0).records);
  // Those that were restored do not count, so that holders get the time to follow them here.
  if (std::cmp_less_equal(std::ranges::count(oldest, epoch, &Record::value), kFewestTombstones)) {
    return;
  }
  std::ranges::sort(oldest, {}, &Record::revision);
  oldest.resize(oldest.size() - kFewestTombstones);
  // A holder that left after `newest` was written needs none that is older.
  std::erase_if(oldest, [&](const Record& record) { return record.revision >= newest.revision; });

  // First, since etcd takes long lists in several steps.
  Transaction forgetting{.writes = {{std::string(kTombstonesPruned), {}, true, Keeper::Nobody}}};
  for (const Record& holder : newest.absent_holders) {
    forgetting.erases.push_back({holder.key, false});
  }
  directory.transact(std::move(forgetting), deadline);
  Transaction pruning;
  for (Record& record : oldest) pruning.erases.push_back({std::move(record.key), false});
  directory.transact(std::move(pruning), deadline);
}

}  // namespace

Tombstone forbid_return(Directory& directory, const std::string& prefix, const Deadline& deadline) {
  Tombstone tombstone;
  const Result holders = directory.transact({.reads = both_records(true)}, deadline);
  if (holders.ranges.at(0).count != holders.ranges.at(1).count) {
    tombstone.absent_holders = absent_holders(directory, deadline);
  }
  const std::string epoch = std::to_string(holders.epoch);
  const Bytes value(epoch.begin(), epoch.end());
  Transaction writing{.writes = {{std::string(kTombstones) + prefix, value, true}}};
  if (!tombstone.absent_holders.empty()) {
    // The other holders keep it too, in case both this process and the registry end.
    writing.writes.front().keeper = Keeper::WriterAndReaders;
    writing.writes.push_back({std::string(kTombstonesRestored), {}, true, Keeper::Nobody});
  }
  tombstone.revision = directory.transact(std::move(writing), deadline).revision;
  if (mix_bits(random_id()) % kTombstonesPerPruning == 0) {
    prune_tombstones(directory, tombstone, value, deadline);
  }
  return tombstone;
}

}  // namespace shardwire::registry
