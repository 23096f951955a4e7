#include "registry/etcd/writing.hpp"

#include <algorithm>
#include <utility>

#include "net/rpc/message.hpp"
#include "registry/ranges.hpp"

namespace shardwire::registry::etcd {
namespace {

/// Each restored record takes a check, and the session takes two.
constexpr std::size_t kRestoredPerRequest = kMaxOperations / 2;

/// Fills requests up to etcd's limits, and sends each when the next operation does not fit.
class Steps {
 public:
  Steps(Keyspace& keyspace, std::vector<Txn::Check> checks)
      : keyspace_(keyspace), txn_{.checks = std::move(checks)} {}

  void add(const Txn::Put& put) {
    make_room(put.key.size() + put.value.size());
    txn_.puts.push_back(put);
  }

  void add(const Span& erased) {
    make_room(erased.first.size() + erased.end.size());
    txn_.deletes.push_back(erased);
  }

  /// None if the checks failed, in which case no step was taken.
  std::optional<std::int64_t> finish() {
    if (revision_ && (bytes_ > 0 || !txn_.checks.empty())) {
      const TxnResult result = keyspace_.commit(std::move(txn_));
      revision_ = result.succeeded ? std::optional(result.revision) : std::nullopt;
    }
    txn_ = {};
    bytes_ = 0;
    return revision_;
  }

 private:
  void make_room(std::size_t bytes) {
    if (txn_.puts.size() + txn_.deletes.size() == kMaxOperations ||
        bytes_ + bytes > kMaxRequestBytes) {
      finish();
    }
    bytes_ += bytes;
  }

  Keyspace& keyspace_;
  Txn txn_;
  std::size_t bytes_ = 0;
  std::optional<std::int64_t> revision_ = 0;
};

}  // namespace

Writer::Outcome Writer::apply(const Transaction& transaction) {
  Records records;
  std::vector<const Record*> restored;
  for (const Record& record : transaction.writes) {
    // One that has conditions must be written together with their check.
    if (record.revision != 0 && transaction.conditions.empty()) {
      restored.push_back(&record);
    } else {
      records[record.key] = &record;
    }
  }
  // Restored records go first, since a reader could misread the writer's own without them.
  restore(restored);
  const Changes changes = prepare(transaction.erases, records);
  std::optional<std::int64_t> revision;
  while (!revision) {
    auto checks = evaluate(transaction.conditions);
    if (!checks) return {.committed = false};
    revision = commit(changes, std::move(*checks));
  }
  for (const Range& range : transaction.erases) {
    const auto [first, last] = entries_in(long_values_, range);
    long_values_.erase(first, last);
  }
  for (const auto& [key, record] : records) long_values_.erase(key);
  long_values_.insert(changes.digests.begin(), changes.digests.end());
  return {.revision = *revision};
}

/// etcd cannot tell valid records from others. So conditions are evaluated here, and etcd checks
/// that nothing has changed since. None if they do not hold.
std::optional<std::vector<Txn::Check>> Writer::evaluate(const std::vector<Range>& conditions) {
  std::vector<Txn::Check> checks;
  if (conditions.empty()) return checks;
  std::int64_t revision = 0;
  const Reader::Listings listings = reader_.list(conditions, revision);
  for (std::size_t i = 0; i < conditions.size(); ++i) {
    const auto* newest = listings[i]->newest();
    const std::uint64_t changed =
        newest != nullptr ? keyspace_.our_revision(newest->second.modified) : 0;
    if (changed != conditions[i].revision) return {};
    checks.push_back({keyspace_.span(conditions[i]), revision + 1, true});
    if (newest != nullptr) checks.push_back({Span::of_key(newest->first), newest->second.modified});
  }
  return checks;
}

void Writer::restore(const std::vector<const Record*>& records) {
  for (std::size_t first = 0; first < records.size();) {
    const auto batch =
        std::span(records).subspan(first, std::min(kRestoredPerRequest, records.size() - first));
    std::vector<Range> ranges;
    ranges.reserve(batch.size());
    for (const Record* record : batch) ranges.push_back({record->key, false});
    std::int64_t revision = 0;
    const Reader::Listings listings = reader_.list(ranges, revision);
    Records missing;
    std::vector<Txn::Check> checks;
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (const auto* found = listings[i]->newest()) {
        const std::uint64_t restored = found->second.record->revision;
        const std::uint64_t written =
            restored != 0 ? restored : keyspace_.our_revision(found->second.modified);
        if (written >= batch[i]->revision) continue;
      }
      missing[batch[i]->key] = batch[i];
      checks.push_back({keyspace_.span(ranges[i]), revision + 1, true});
    }
    if (commit(prepare({}, missing), std::move(checks))) first += batch.size();
  }
}

Writer::Changes Writer::prepare(const std::vector<Range>& erases, const Records& records) const {
  Changes changes;
  std::map<std::string, Bytes> replaced;
  for (const auto& [key, record] : records) {
    const std::string record_key = keyspace_.record_key(key);
    const std::int64_t lease = record->durable ? 0 : keyspace_.lease();
    const Bytes& value = record->value;
    stored::RecordT head{.durable = record->durable,
                         .keeper = static_cast<std::uint8_t>(record->keeper),
                         .revision = record->revision};
    if (value.size() <= (record->durable ? kLongestDurableValue : kLongestInlineValue)) {
      head.value = value;
    } else {
      head.size = value.size();
      head.digest = changes.digests[key] = keyspace_.digest(record_key, value);
      for (std::size_t at = 0; at < value.size(); at += kPieceBytes) {
        const auto* first = reinterpret_cast<const char*>(value.data() + at);
        changes.pieces.push_back({keyspace_.piece(head.digest, at / kPieceBytes),
                                  std::string(first, std::min(kPieceBytes, value.size() - at)),
                                  lease});
      }
    }
    changes.puts.push_back({record_key, keyspace_.seal(record_key, net::encode(head)), lease});
    if (const auto old = long_values_.find(key); old != long_values_.end()) replaced.insert(*old);
  }
  for (const Range& range : erases) {
    // etcd refuses to delete and put one key together, so the deletes go around the puts.
    Span rest = keyspace_.span(range);
    for (auto [put, last] = entries_in(records, range); put != last; ++put) {
      const Span spared = Span::of_key(keyspace_.record_key(put->first));
      if (rest.first < spared.first) changes.deletes.push_back({rest.first, spared.first});
      rest.first = spared.end;
    }
    if (rest.first < rest.end) changes.deletes.push_back(std::move(rest));
    const auto [first, last] = entries_in(long_values_, range);
    replaced.insert(first, last);
  }
  for (const auto& [key, digest] : replaced) {
    const auto successor = changes.digests.find(key);
    if (successor != changes.digests.end() && successor->second == digest) continue;
    changes.deletes.push_back(Span::of_prefix(keyspace_.pieces(digest)));
  }
  return changes;
}

std::optional<std::int64_t> Writer::commit(const Changes& changes, std::vector<Txn::Check> checks) {
  // Nobody looks at the pieces until their record is there.
  Steps upload(keyspace_, {});
  for (const Txn::Put& piece : changes.pieces) upload.add(piece);
  upload.finish();
  // Puts come first, so that between steps a reader sees too much rather than too little.
  Steps steps(keyspace_, std::move(checks));
  for (const Txn::Put& put : changes.puts) steps.add(put);
  for (const Span& erased : changes.deletes) steps.add(erased);
  return steps.finish();
}

}  // namespace shardwire::registry::etcd
