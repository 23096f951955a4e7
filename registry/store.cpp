#include "registry/store.hpp"

#include <algorithm>
#include <utility>

#include "core/random.hpp"
#include "registry/ranges.hpp"
#include "registry/revision.hpp"

namespace shardwire::registry {
namespace {

constexpr std::uint64_t kNoRecords = UINT64_MAX;

}  // namespace

Store::Store() : epoch_(random_id()), revision_(first_revision()) {}

void Store::disown(const std::string& key, const Entry& entry) {
  if (entry.writer != 0) keys_by_writer_[entry.writer].erase(key);
}

bool Store::apply(Transaction& transaction, Writer writer, Keys& changed) {
  for (const Range& condition : transaction.conditions) {
    if (read(condition, kNoRecords).revision != condition.revision) return false;
  }
  if (transaction.erases.empty() && transaction.writes.empty()) return true;
  for (const Record& record : transaction.writes) revision_ = std::max(revision_, record.revision);
  ++revision_;
  for (const Range& range : transaction.erases) {
    const auto [first, last] = entries_in(entries_, range);
    for (auto entry = first; entry != last; ++entry) {
      disown(entry->first, entry->second);
      changed.insert(entry->first);
    }
    entries_.erase(first, last);
  }
  for (Record& record : transaction.writes) {
    Entry& entry = entries_[record.key];
    if (record.revision != 0 && record.revision <= entry.first_revision) continue;
    disown(record.key, entry);
    entry = {std::move(record.value), revision_, record.revision != 0 ? record.revision : revision_,
             record.durable ? 0 : writer, record.keeper};
    if (!record.durable) keys_by_writer_[writer].insert(record.key);
    changed.insert(record.key);
  }
  return true;
}

Store::Keys Store::forget(Writer writer) {
  auto keys = keys_by_writer_.extract(writer);
  if (!keys) return {};
  ++revision_;
  for (const std::string& key : keys.mapped()) entries_.erase(key);
  return std::move(keys.mapped());
}

RangeResult Store::read(const Range& range, std::uint64_t after) const {
  RangeResult result;
  const auto [first, last] = entries_in(entries_, range);
  for (auto entry = first; entry != last; ++entry) {
    ++result.count;
    result.revision = std::max(result.revision, entry->second.revision);
    if (const Entry& found = entry->second; found.revision > after) {
      result.records.push_back(
          {entry->first, found.value, found.writer == 0, found.keeper, found.first_revision});
    }
  }
  return result;
}

std::uint64_t Store::wanted_after(const Transaction& transaction, const Range& range) const {
  if (range.count_only) return kNoRecords;
  return transaction.epoch == epoch_ ? range.revision : 0;
}

Result Store::read(const Transaction& transaction) const {
  Result result{.revision = revision_, .epoch = epoch_};
  for (const Range& range : transaction.reads) {
    result.ranges.push_back(read(range, wanted_after(transaction, range)));
  }
  return result;
}

std::size_t Store::bytes_to_read(const Transaction& transaction) const {
  std::size_t bytes = 0;
  for (const Range& range : transaction.reads) {
    const std::uint64_t after = wanted_after(transaction, range);
    if (after == kNoRecords) continue;
    for (auto [entry, last] = entries_in(entries_, range); entry != last; ++entry) {
      if (entry->second.revision > after) bytes += entry->first.size() + entry->second.value.size();
    }
  }
  return bytes;
}

bool Store::has_changes(const Transaction& transaction) const {
  return transaction.epoch != epoch_ ||
         std::ranges::any_of(transaction.reads, [this](const Range& range) {
           const RangeResult now = read(range, kNoRecords);
           return now.count != range.known_count || now.revision > range.revision;
         });
}

}  // namespace shardwire::registry
