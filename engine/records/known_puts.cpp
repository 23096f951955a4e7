#include "engine/records/known_puts.hpp"

#include <algorithm>

#include "core/tensor/tensor.hpp"
#include "engine/records/record_keys.hpp"
#include "layout/planning/coverage.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

const Form& shard_of(const Manifest& put) {
  return put.form(0);
}

std::uint64_t added_since(const Contributions& seen, const Contributions& now) {
  std::uint64_t added = 0;
  for (const auto& [record, elements] : now) {
    const auto earlier = seen.find(record);
    added += elements - (earlier != seen.end() ? std::min(earlier->second, elements) : 0);
  }
  return added;
}

}  // namespace

void KnownPuts::ask(std::vector<registry::Range>& reads) const {
  reads.push_back(
      {scope_ == Scope::Listed ? record_keys::listed_puts(key_) : record_keys::puts_of(key_)});
  if (scope_ != Scope::Manifests) reads.push_back({record_keys::tallies(key_)});
}

void KnownPuts::take(std::span<const registry::RangeResult>& ranges) {
  manifests_ = read_puts(ranges.front().records);
  ranges = ranges.subspan(1);
  if (scope_ == Scope::Manifests) return;
  tallies_.clear();
  for (const registry::Record& record : ranges.front().records) {
    tallies_.emplace(record.key, net::decode<record::TallyT>(record.value));
  }
  ranges = ranges.subspan(1);
}

std::size_t KnownPuts::shard_count() const {
  std::size_t count = manifests_.size();
  if (has_all()) return count;
  for (const auto& [record, tally] : tallies_) count += tally.shards;
  return count;
}

PutVersion KnownPuts::oldest_version() const {
  return manifests_.empty() ? PutVersion{} : manifests_.back()->version;
}

std::map<PutVersion, KnownPuts::Progress> KnownPuts::progress() const {
  std::map<PutVersion, Progress> versions;
  for (const ManifestPtr& put : manifests_) {
    if (!record_keys::is_listed(put->publication())) continue;
    Progress& progress = versions[put->version];
    progress.type = &shard_of(*put).type;
    progress.contributions[record_keys::put(key_, put->publication())] =
        layout::count_selected(shard_of(*put).shard.selection);
  }
  for (const auto& [record, tally] : tallies_) {
    versions[{.number = tally.version}].contributions[record] = tally.elements;
  }
  return versions;
}

bool KnownPuts::needs_all(const PutVersion& version, const Shortfalls& known) const {
  if (has_all()) return false;
  return std::ranges::any_of(progress(), [&](const auto& entry) {
    const auto& [other, now] = entry;
    if (now.type == nullptr) return true;
    if (other <= version) return false;
    const std::uint64_t total = count_elements(now.type->shape);
    const auto last = known.find(other);
    if (last == known.end()) return added_since({}, now.contributions) >= total;
    return added_since(last->second.seen, now.contributions) >=
           std::min(last->second.missing, total);
  });
}

Shortfalls KnownPuts::shortfalls(const PutVersion& version) const {
  Shortfalls found;
  std::map<PutVersion, Progress> versions = progress();
  for (auto first = manifests_.begin(); first != manifests_.end() && (*first)->version > version;) {
    const Manifest& newest = **first;
    const TensorType& type = shard_of(newest).type;
    std::vector<const layout::Selection*> shards;
    for (; first != manifests_.end() && (*first)->version == newest.version; ++first) {
      if (shard_of(**first).type == type) shards.push_back(&shard_of(**first).shard.selection);
    }
    Shortfall& shortfall = found[newest.version];
    shortfall.seen = std::move(versions[newest.version].contributions);
    for (const Slice& gap : layout::find_gaps(type.shape, shards)) {
      shortfall.missing += count_elements(gap.shape);
    }
  }
  return found;
}

std::vector<std::string> KnownPuts::tallies_below(const PutVersion& version) const {
  std::vector<std::string> records;
  for (const auto& [record, tally] : tallies_) {
    if (PutVersion{.number = tally.version} < version) records.push_back(record);
  }
  return records;
}

}  // namespace shardwire::engine
