#include "registry/ledger.hpp"

#include <algorithm>

#include "registry/ranges.hpp"

namespace shardwire::registry {
namespace {

/// A process that lives for months restores its newest durable records only.
constexpr std::size_t kKeptRecords = 1024;

}  // namespace

void Ledger::note_changes(const Transaction& transaction, std::uint64_t revision) {
  for (const Range& range : transaction.erases) {
    for (auto* records : {&own_, &kept_}) {
      const auto [first, last] = entries_in(*records, range);
      records->erase(first, last);
    }
  }
  for (const Record& record : transaction.writes) {
    if (record.revision != 0) {
      keep_if_newer(record);
      continue;
    }
    own_.erase(record.key);
    kept_.erase(record.key);
    if (!record.durable) {
      own_.emplace(record.key, record).first->second.revision = revision;
    } else if (record.keeper != Keeper::Nobody) {
      keep(record, revision);
    }
  }
}

void Ledger::note_reads(const Result& result) {
  for (const RangeResult& range : result.ranges) {
    for (const Record& record : range.records) {
      if (record.keeper == Keeper::WriterAndReaders) keep_if_newer(record);
    }
  }
}

void Ledger::keep_if_newer(const Record& record) {
  if (!record.durable || record.keeper == Keeper::Nobody) return;
  const auto kept = kept_.find(record.key);
  if (kept == kept_.end() || kept->second.revision < record.revision) keep(record, record.revision);
}

void Ledger::keep(const Record& record, std::uint64_t revision) {
  kept_.insert_or_assign(record.key, record).first->second.revision = revision;
  if (kept_.size() <= std::max(kept_after_trimming_, kKeptRecords) + kKeptRecords) return;
  std::vector<const Record*> for_absent_holders;
  std::vector<const Record*> others;
  for (const auto& [key, kept] : kept_) {
    if (key.starts_with(kHolders)) continue;
    const bool needed = key.starts_with(kTombstones) && kept.keeper == Keeper::WriterAndReaders;
    (needed ? for_absent_holders : others).push_back(&kept);
  }
  keep_newest(std::move(for_absent_holders), kMostTombstones);
  keep_newest(std::move(others), kKeptRecords);
  kept_after_trimming_ = kept_.size();
}

void Ledger::keep_newest(std::vector<const Record*> records, std::size_t count) {
  if (records.size() <= count) return;
  std::ranges::sort(records, {},
                    [](const Record* kept) { return std::pair(kept->keeper, kept->revision); });
  records.resize(records.size() - count);
  for (const Record* kept : records) {
    unconfirmed_.erase(kept->key);
    kept_.erase(kept_.find(kept->key));
  }
}

void Ledger::note_failure(const Transaction& transaction) {
  for (const Record& record : transaction.writes) {
    if (!record.durable) unconfirmed_.insert(record.key);
  }
}

void Ledger::note_unconfirmed(const Transaction& transaction, std::uint64_t revision) {
  note_failure(transaction);
  if (!transaction.conditions.empty()) return;
  for (const Record& record : transaction.writes) {
    if (record.keeper != Keeper::Nobody) unconfirmed_.insert(record.key);
  }
  for (const Range& range : transaction.erases) {
    const auto [first, last] = entries_in(own_, range);
    for (auto entry = first; entry != last; ++entry) unconfirmed_.insert(entry->first);
  }
  note_changes(transaction, revision);
}

void Ledger::mark_own_unconfirmed() {
  for (const auto& [key, record] : own_) unconfirmed_.insert(key);
}

void Ledger::mark_kept_unconfirmed() {
  for (const auto& [key, record] : kept_) unconfirmed_.insert(key);
}

Transaction Ledger::announcement() const {
  Transaction announcement{.urgent = true};
  bool restores_tombstones = false;
  for (const std::string& key : unconfirmed_) {
    if (const auto own = own_.find(key); own != own_.end()) {
      announcement.writes.push_back({key, own->second.value});
      if (const auto& needs = own->second.needs) {
        announcement.writes.insert(announcement.writes.end(), needs->begin(), needs->end());
      }
    } else if (const auto kept = kept_.find(key); kept != kept_.end()) {
      announcement.writes.push_back(kept->second);
      restores_tombstones = restores_tombstones || key.starts_with(kTombstones);
    } else {
      announcement.erases.push_back({key, false});
    }
  }
  if (restores_tombstones) {
    announcement.writes.push_back({std::string(kTombstonesRestored), {}, true, Keeper::Nobody});
  }
  return announcement;
}

std::vector<std::string> Ledger::apply_tombstones(std::span<const Record> tombstones,
                                                  std::uint64_t written_by) {
  std::vector<std::string> dropped;
  for (const Record& tombstone : tombstones) {
    if (tombstone.revision > written_by) continue;
    auto [entry, last] = entries_in(own_, {tombstone.key.substr(kTombstones.size())});
    while (entry != last) {
      if (entry->second.revision >= tombstone.revision) {
        ++entry;
        continue;
      }
      dropped.push_back(entry->first);
      unconfirmed_.insert(entry->first);
      entry = own_.erase(entry);
    }
  }
  return dropped;
}

}  // namespace shardwire::registry
