#include "engine/volume/held_shards.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iterator>
#include <optional>
#include <tuple>

#include "core/random.hpp"
#include "engine/memory/views.hpp"
#include "engine/records/record_keys.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

/// A view lies within `length` bytes from `start`, in every `period`.
struct Band {
  std::int64_t period = 0;
  std::int64_t start = 0;
  std::int64_t length = 0;
};

/// None for an empty view.
std::optional<layout::Extent> address_range(const layout::Footprint& view) {
  const std::vector<layout::Extent> extents = extents_of({&view, 1});
  return extents.empty() ? std::nullopt : std::optional(extents.front());
}

Band band_of(const layout::Footprint& view, const layout::Extent& range) {
  Band band{.length = range.size()};
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    const std::int64_t stride = std::abs(view.strides[dim]);
    if (view.shape[dim] == 1 || stride <= band.period) continue;
    band = {stride, range.begin % stride, range.size() - ((view.shape[dim] - 1) * stride)};
  }
  return band.length < band.period ? band : Band{0, range.begin, range.size()};
}

std::optional<Band> band_in_place(const HeldShard& shard) {
  const auto range = shard.in_place ? address_range(shard.view) : std::nullopt;
  return range ? std::optional(band_of(shard.view, *range)) : std::nullopt;
}

}  // namespace

bool SelectionOrder::operator()(const layout::Selection* left,
                                const layout::Selection* right) const {
  return *left < *right;
}

void HeldShards::add(const HeldShard& shard) {
  Version& version = keys_[shard.key].versions[shard.version];
  version.shards.emplace(&shard.selection, &shard);
  if (const auto band = band_in_place(shard)) {
    Bands& bands = version.in_place[band->period];
    bands.by_start.emplace(band->start, &shard);
    bands.longest = std::max(bands.longest, band->length);
  }
  if (record_keys::is_listed(shard.id)) return;
  if (version.tally_key.empty()) {
    version.tally_key = record_keys::tallies(shard.key) + format_id(random_id());
    version.tally.version = shard.version.number;
  }
  ++version.tally.shards;
  version.tally.elements += layout::count_selected(shard.selection);
  changed_tallies_[version.tally_key] = version.tally;
}

void HeldShards::remove(const HeldShard& shard) {
  auto& versions = keys_.at(shard.key).versions;
  Version& version = versions.at(shard.version);
  auto entry = version.shards.lower_bound(&shard.selection);
  while (entry->second != &shard) ++entry;
  version.shards.erase(entry);
  if (const auto band = band_in_place(shard)) {
    version.in_place.at(band->period).by_start.erase({band->start, &shard});
  }
  if (!record_keys::is_listed(shard.id)) {
    --version.tally.shards;
    changed_tallies_[version.tally_key] = version.tally;
  }
  if (version.shards.empty()) versions.erase(shard.version);
  if (versions.empty()) keys_.erase(shard.key);
}

void HeldShards::take_tallies(registry::Transaction& transaction) {
  for (const auto& [record, tally] : std::exchange(changed_tallies_, {})) {
    if (tally.shards > 0) {
      transaction.writes.push_back({record, net::encode(tally)});
    } else {
      transaction.erases.push_back({record, false});
    }
  }
}

const HeldShards::Version* HeldShards::find(const std::string& key,
                                            const PutVersion& version) const {
  const auto held = keys_.find(key);
  if (held == keys_.end()) return nullptr;
  const auto entry = held->second.versions.find(version);
  return entry != held->second.versions.end() ? &entry->second : nullptr;
}

bool HeldShards::has_listed(const std::string& key, const PutVersion& version) const {
  const Version* held = find(key, version);
  return held != nullptr && held->shards.size() > held->tally.shards;
}

std::vector<PublicationId> HeldShards::with_slice(const std::string& key, const PutVersion& version,
                                                  const layout::Selection& selection) const {
  std::vector<PublicationId> found;
  if (const Version* held = find(key, version)) {
    for (auto [entry, last] = held->shards.equal_range(&selection); entry != last; ++entry) {
      found.push_back(entry->second->id);
    }
  }
  return found;
}

std::vector<PublicationId> HeldShards::put_before(const std::string& key,
                                                  std::uint64_t revision) const {
  std::vector<PublicationId> found;
  const auto held = keys_.find(key);
  if (held == keys_.end()) return found;
  for (const auto& [number, version] : held->second.versions) {
    for (const auto& [selection, shard] : version.shards) {
      if (shard->put_at < revision) found.push_back(shard->id);
    }
  }
  return found;
}

void HeldShards::take_overwritten(const std::string& key, const PutVersion& version,
                                  const layout::Footprint& view,
                                  std::vector<PublicationId>& found) {
  const auto held = keys_.find(key);
  const auto range = address_range(view);
  if (held == keys_.end() || !range) return;
  const auto take_from = [&](Bands& bands, std::int64_t start, std::int64_t length) {
    auto entry = bands.by_start.lower_bound({start - bands.longest + 1, nullptr});
    while (entry != bands.by_start.end() && entry->first < start + length) {
      const bool overlaps = layout::find_overlap(std::array{entry->second->view, view}).has_value();
      if (overlaps) found.push_back(entry->second->id);
      entry = overlaps ? bands.by_start.erase(entry) : std::next(entry);
    }
  };
  const Band own = band_of(view, *range);
  for (auto& [number, other] : held->second.versions) {
    if (number == version) continue;
    for (auto& [period, bands] : other.in_place) {
      if (period == 0) {
        take_from(bands, range->begin, range->size());
        continue;
      }
      // A band may reach into the next period.
      for (const std::int64_t shift : {-period, std::int64_t{0}, period}) {
        take_from(bands, (range->begin % period) + shift,
                  period == own.period ? own.length : range->size());
      }
    }
  }
}

Shortfalls* HeldShards::shortfalls(const std::string& key) {
  const auto held = keys_.find(key);
  return held != keys_.end() ? &held->second.shortfalls : nullptr;
}

}  // namespace shardwire::engine
