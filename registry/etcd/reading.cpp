#include "registry/etcd/reading.hpp"

#include <algorithm>
#include <utility>

#include "core/log.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::registry::etcd {
namespace {

constexpr std::size_t kFewestRemembered = 8;
constexpr std::size_t kMostRemembered = 1 << 16;
constexpr std::size_t kPiecesPerRequest = 64;

}  // namespace

const std::pair<const std::string, Reader::Head>* Reader::Listing::newest() const {
  const std::pair<const std::string, Head>* newest = nullptr;
  for (const auto& entry : heads) {
    if (!entry.second.record) continue;
    if (newest == nullptr || entry.second.modified > newest->second.modified) newest = &entry;
  }
  return newest;
}

void Reader::forget() {
  known_.clear();
  corrupt_.clear();
}

void Reader::ignore(const std::string& key, Head& head) {
  head.record.reset();
  if (std::exchange(warned_, true)) return;
  log(LogLevel::Warning,
      fmt::format("ignoring records in etcd that lack a valid HMAC, such as {:?}", key));
}

void Reader::merge(Listing& listing, const TxnResult::Found& found) {
  for (const KeyValue& entry : found.entries) {
    Head& head = listing.heads[entry.key];
    head.modified = entry.modified;
    const std::optional<Bytes> payload = keyspace_.unseal(entry);
    if (payload && !corrupt_.contains({entry.key, entry.modified})) {
      head.record = net::decode<stored::RecordT>(*payload);
    } else {
      ignore(entry.key, head);
    }
  }
}

void Reader::remember(const Range& range, const std::shared_ptr<Listing>& listing) {
  if (!range.prefix || listing->heads.size() < kFewestRemembered) return;
  std::size_t heads = listing->heads.size();
  for (const auto& [prefix, known] : known_) heads += known->heads.size();
  if (heads > kMostRemembered) known_.clear();
  const auto is_long = [](const auto& entry) {
    return entry.second.record && entry.second.record->value.size() > kLongestInlineValue;
  };
  if (!listing->heads.empty() && is_long(*listing->heads.begin())) return;
  if (listing->heads.size() <= kMostRemembered) known_[range.key] = listing;
}

Reader::Listings Reader::list(std::span<const Range> ranges, std::int64_t& revision) {
  Listings listings;
  std::vector<std::size_t> unread;
  for (const Range& range : ranges) {
    auto known = range.prefix ? known_.extract(range.key) : decltype(known_)::node_type();
    unread.push_back(listings.size());
    listings.push_back(known ? std::move(known.mapped()) : std::make_shared<Listing>());
  }
  while (!unread.empty() || revision == 0) {
    const std::size_t count = std::min(unread.size(), kMaxOperations);
    const std::vector<std::size_t> batch(unread.end() - count, unread.end());
    unread.resize(unread.size() - count);
    Txn txn;
    for (const std::size_t i : batch) {
      txn.gets.push_back({keyspace_.span(ranges[i]), revision, listings[i]->revision + 1});
    }
    const TxnResult result = keyspace_.commit(std::move(txn));
    if (revision == 0) revision = result.revision;
    for (std::size_t k = 0; k < count; ++k) {
      Listing& listing = *listings[batch[k]];
      merge(listing, result.found[k]);
      const bool only_changes = std::exchange(listing.revision, revision) != 0;
      if (only_changes && listing.heads.size() != result.found[k].count) {
        listing = {};  // Some have gone, and only a whole read says which.
        unread.push_back(batch[k]);
      }
    }
  }
  for (std::size_t i = 0; i < ranges.size(); ++i) remember(ranges[i], listings[i]);
  return listings;
}

bool Reader::is_wanted(const Transaction& transaction, const Range& range, const Head& head) const {
  return head.record && !range.count_only &&
         (transaction.epoch != keyspace_.epoch() ||
          keyspace_.our_revision(head.modified) > range.revision);
}

/// The long values that the reads will return, by digest.
std::map<Bytes, Bytes> Reader::fetch_values(const Transaction& transaction,
                                            const Listings& listings, std::int64_t revision) {
  std::map<Bytes, Bytes> values;
  std::vector<std::pair<Txn::Get, Bytes*>> pieces;
  for (std::size_t i = 0; i < listings.size(); ++i) {
    for (const auto& [key, head] : listings[i]->heads) {
      if (!is_wanted(transaction, transaction.reads[i], head) || head.record->size == 0) continue;
      const auto [value, added] = values.try_emplace(head.record->digest);
      for (std::size_t index = 0; added && index * kPieceBytes < head.record->size; ++index) {
        pieces.emplace_back(Txn::Get{Span::of_key(keyspace_.piece(value->first, index)), revision},
                            &value->second);
      }
    }
  }
  for (std::size_t first = 0; first < pieces.size(); first += kPiecesPerRequest) {
    const auto batch =
        std::span(pieces).subspan(first, std::min(kPiecesPerRequest, pieces.size() - first));
    Txn txn;
    for (const auto& [get, value] : batch) txn.gets.push_back(get);
    const TxnResult result = keyspace_.commit(std::move(txn));
    for (std::size_t k = 0; k < batch.size(); ++k) {
      for (const KeyValue& piece : result.found[k].entries) {
        batch[k].second->insert(batch[k].second->end(), piece.value.begin(), piece.value.end());
      }
    }
  }
  return values;
}

Result Reader::read(const Transaction& transaction, std::int64_t revision) {
  const Listings listings = list(transaction.reads, revision);
  const std::map<Bytes, Bytes> values = fetch_values(transaction, listings, revision);
  Result result{.revision = keyspace_.our_revision(revision), .epoch = keyspace_.epoch()};
  for (std::size_t i = 0; i < listings.size(); ++i) {
    RangeResult& range = result.ranges.emplace_back();
    for (auto& [key, head] : listings[i]->heads) {
      if (!head.record) continue;
      const std::uint64_t changed = keyspace_.our_revision(head.modified);
      if (is_wanted(transaction, transaction.reads[i], head)) {
        const stored::RecordT& record = *head.record;
        const Bytes& value = record.size == 0 ? record.value : values.at(record.digest);
        if (record.size != 0 && keyspace_.digest(key, value) != record.digest) {
          corrupt_.emplace(key, head.modified);
          ignore(key, head);
          continue;
        }
        range.records.push_back({keyspace_.key_in(key), value, record.durable,
                                 static_cast<Keeper>(record.keeper),
                                 record.revision != 0 ? record.revision : changed});
      }
      ++range.count;
      range.revision = std::max(range.revision, changed);
    }
  }
  return result;
}

}  // namespace shardwire::registry::etcd
