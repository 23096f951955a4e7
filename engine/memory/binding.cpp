#include "engine/memory/binding.hpp"

#include <algorithm>
#include <deque>
#include <numeric>
#include <unordered_map>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/random.hpp"
#include "engine/memory/casts.hpp"

namespace shardwire::engine {
namespace {

std::vector<layout::Footprint> footprints_of(const std::vector<Part>& parts) {
  std::vector<layout::Footprint> views;
  views.reserve(parts.size());
  for (const Part& part : parts) views.push_back(footprint_of(part.tensor));
  return views;
}

}  // namespace

Binding::Binding(datapath::DataPath& data_path, const std::vector<Part>& parts,
                 const ShareOptions& options)
    : gpus_(gpus_of(parts)),
      manifest_{.id = ManifestId{random_id()}, .owner = data_path.address()} {
  std::vector<CheckedPart> checked_parts;
  checked_parts.reserve(parts.size());
  for (const Part& part : parts) checked_parts.push_back(check_part(part));
  Casts casts = choose_casts(parts, options);
  manifest_.unmatched_overrides = std::move(casts.unmatched);
  std::vector<layout::Footprint> views = footprints_of(parts);
  const std::vector<std::size_t> aliases = find_aliases(views);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const bool copied =
        options.copy || part.snapshot || part.temporary || casts.dtypes[i] != part.tensor.dtype;
    checked_parts[i].form.per_rank = part.snapshot;
    bound_.push_back(
        {.part = part, .copied = copied, .alias_of = aliases[i], .device = device_of(views[i])});
    if (!copied) continue;
    bound_.back().part.tensor.owner.reset();
    views[i] = no_view();
  }
  const auto sizes = lay_out_copies(checked_parts, casts.dtypes);
  buffers_.resize(options.copy ? 2 : 1);
  for (auto& buffer : buffers_) {
    for (const auto& [device, size] : sizes)
      buffer[device] = data_path.volume_memory(device).allocate(size);
  }
  fill_manifest(std::move(checked_parts),
                register_views(data_path, views, datapath::Access::Published, watch_));
  prepare_checks(views);
}

std::map<Device, std::int64_t> Binding::lay_out_copies(std::vector<CheckedPart>& checked_parts,
                                                       const std::vector<DType>& dtypes) {
  std::map<Device, std::int64_t> ends;
  for (std::size_t i = 0; i < checked_parts.size(); ++i) {
    Bound& bound = bound_[i];
    if (!bound.copied) continue;
    const std::int64_t size = checked_parts[i].store_as(dtypes[i]);
    CheckedPart& checked = checked_parts[i];
    const CheckedPart& alias_of = checked_parts[bound.alias_of];
    // Tied weights are copied once.
    if (bound_[bound.alias_of].takes_copy && alias_of.form.type.dtype == checked.form.type.dtype &&
        bound_[bound.alias_of].part.tensor.dtype == bound.part.tensor.dtype &&
        alias_of.form.shard.strides == checked.form.shard.strides) {
      checked.offset = alias_of.offset;
    } else if (size > 0) {
      std::int64_t& end = ends[bound.device];
      bound.takes_copy = true;
      checked.offset = end;
      end = round_up(checked_add(end, size), kCacheLineBytes);
    }
  }
  return ends;
}

void Binding::fill_manifest(std::vector<CheckedPart> checked_parts,
                            const std::vector<Registered>& registered) {
  // The blocks of a buffer come first.
  const auto& blocks = buffers_.front();
  std::vector<Place> places(blocks.size());
  std::unordered_map<datapath::RegionId, std::uint32_t> place_of_region;
  for (std::size_t i = 0; i < checked_parts.size(); ++i) {
    if (const auto block = blocks.find(bound_[i].device);
        bound_[i].copied && block != blocks.end()) {
      checked_parts[i].place = std::distance(blocks.begin(), block);
    }
    const auto& region = registered[i].region;
    if (!region) continue;
    const auto [place, added] = place_of_region.try_emplace(region->id(), places.size());
    if (added) {
      places.push_back({region->id()});
      regions_.push_back(region);
    }
    checked_parts[i].place = place->second;
    checked_parts[i].offset = registered[i].offset;
  }
  for (const auto& buffer : buffers_) {
    auto place = places.begin();
    for (const auto& [device, block] : buffer) *place++ = {block.region->id(), block.offset};
    manifest_.buffers.push_back(places);
  }

  std::vector<std::size_t> order(checked_parts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](std::size_t i) -> const std::string& { return bound_[i].part.key; });
  for (const std::size_t i : order) {
    Entry entry = checked_parts[i].entry(bound_[i].part.key);
    for (const Entry& earlier : manifest_.find(entry.key)) {
      if (earlier.type() != entry.type()) {
        invalid("the parts have '{}' as {} and as {}", entry.key, to_string(earlier.type()),
                to_string(entry.type()));
      }
      const bool same = *earlier.form == *entry.form && earlier.offset == entry.offset &&
                        earlier.place == entry.place;
      if (earlier.selection() == entry.selection() && !same &&
          bound_[i].part.tensor.num_elements() > 0) {
        invalid("the parts have {} of '{}' twice", layout::to_string(entry.selection()), entry.key);
      }
    }
    bound_[i].entry = manifest_.entries.size();
    manifest_.entries.push_back(std::move(entry));
  }
}

void Binding::prepare_checks(std::span<const layout::Footprint> views) {
  for (std::uint32_t buffer = 0; buffer < buffers_.size(); ++buffer) {
    std::vector<const datapath::Region*> regions;
    for (const auto& [device, block] : buffers_[buffer]) regions.push_back(block.region.get());
    for (const auto& region : regions_) regions.push_back(region.get());
    samplers_.push_back(std::make_shared<Sampler>(manifest_, buffer, regions));
  }
  std::int64_t cost = 0;
  for (const Bound& bound : bound_) {
    cost += digest_cost(bound.device.is_gpu() ? kCheapDigests : bound.part.tensor.num_bytes());
  }
  is_small_ = cost <= kCheapDigests;
  in_place_ = extents_of(views);
}

bool Binding::overlaps(std::span<const std::span<const std::byte>> memory) const {
  return std::ranges::any_of(memory, [&](std::span<const std::byte> bytes) {
    const auto begin = std::bit_cast<std::int64_t>(bytes.data());
    const auto next = std::ranges::upper_bound(in_place_, begin, {}, &layout::Extent::end);
    return !bytes.empty() && next != in_place_.end() && next->begin < begin + std::ssize(bytes);
  });
}

std::shared_ptr<const TrackedParts> Binding::track(const std::vector<Part>& parts) const {
  if (in_place_.empty()) return nullptr;
  std::vector<TrackedParts::InPlace> in_place;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!bound_[i].copied) in_place.push_back({bound_[i].entry, &parts[i].tensor});
  }
  return std::make_shared<TrackedParts>(in_place);
}

std::shared_ptr<WriteGuard> Binding::guard(std::uint32_t buffer,
                                           std::shared_ptr<PublicationDigests> digests,
                                           std::shared_ptr<const TrackedParts> tracked,
                                           const Error& consequence,
                                           WriteGuard::Scope scope) const {
  const bool exact = is_small_ && tracked != nullptr;
  return std::make_shared<WriteGuard>(WriteGuard::Subject{
      samplers_.at(buffer), std::move(digests), std::move(tracked), exact, scope, consequence});
}

bool Binding::serves(const std::vector<Part>& parts) const {
  if (parts.size() != bound_.size()) return false;
  bool moved = false;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!same_form(parts[i], bound_[i].part)) return false;
    if (bound_[i].takes_copy && shardwire::device_of(parts[i].tensor.data) != bound_[i].device)
      return false;
    if (parts[i].tensor.data == bound_[i].part.tensor.data) continue;
    if (!bound_[i].copied) return false;
    moved = true;
  }
  return !moved ||
         std::ranges::equal(find_aliases(footprints_of(parts)), bound_, {}, {}, &Bound::alias_of);
}

bool Binding::is_stale() const {
  return watch_->is_stale() || std::ranges::any_of(regions_, &datapath::Region::is_stale);
}

void Binding::disown_copied(std::vector<Part>& parts) const {
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!bound_[i].copied) continue;
    parts[i].tensor.owner.reset();
    parts[i].tensor.tracking = {};
  }
}

void Binding::snapshot(const std::vector<Part>& parts, std::uint32_t buffer,
                       net::Reactor& reactor) const {
  std::deque<layout::Footprint> views;
  std::vector<Snapshot> snapshots;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!bound_[i].takes_copy) continue;
    const Entry& entry = manifest_.entries[bound_[i].entry];
    snapshots.push_back({&views.emplace_back(footprint_of(parts[i].tensor)), parts[i].tensor.dtype,
                         entry.form.get(),
                         buffers_[buffer].at(bound_[i].device).data() + entry.offset, entry.key});
  }
  take_snapshots(snapshots, reactor);
}

}  // namespace shardwire::engine
