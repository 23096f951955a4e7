#include "engine/memory/publication_digests.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/fail.hpp"
#include "core/tensor/tensor.hpp"
#include "layout/host_copy.hpp"
#include "transport/region_table.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kMaxPartsKept = 1024;
/// An owner cannot free a region while its digests wait for their launch.
constexpr std::size_t kMostRegionsHeld = 48;

}  // namespace

void DigestBatch::add(const TensorType& type, const layout::Shard& shard, std::byte* base,
                      Device device, const layout::Selection& part) {
  const auto tag = static_cast<std::uint32_t>(sums_.size() - flushed_);
  std::uint64_t& sum = sums_.emplace_back();
  if (base == nullptr) return;
  const auto unit = static_cast<std::int64_t>(element_size(type.dtype));
  const layout::Shard whole{layout::select(Whole{}, type.shape), 0,
                            dense_strides(type.shape, unit)};
  const layout::Source source{&shard};
  for (const auto& planned :
       layout::Planner().plan(type.shape, unit, whole, {&source, 1}, part, {})) {
    if (device.is_gpu()) {
      on_gpus_[device].push_back({base, planned.copy, tag});
    } else {
      sum += layout::digest_on_host(planned.copy, base);
    }
  }
}

const std::vector<std::uint64_t>& DigestBatch::flush() {
  for (const auto& [device, all] : std::exchange(on_gpus_, {})) {
    gpu::add_digests(device, all, std::span(sums_).subspan(flushed_));
  }
  flushed_ = sums_.size();
  return sums_;
}

std::vector<std::uint64_t> PublicationDigests::measure(
    std::span<const EntryPart> parts, const std::function<void()>& before_pass) const {
  DigestBatch batch;
  std::map<std::shared_ptr<transport::PublishedRegion>, transport::PublishedRegion::Use> held;
  for (const auto& [entry, part] : parts) {
    if (held.size() == kMostRegionsHeld) {
      batch.flush();
      held.clear();
    }
    // It may take locks, so not while regions are held.
    if (before_pass && held.empty()) before_pass();
    const Form& form = manifest_->form(entry);
    if (form.is_empty()) {
      batch.add(form.type, form.shard, nullptr, {}, form.shard.selection);
      continue;
    }
    const Place& place = manifest_->place(buffer_, entry);
    const auto region = regions_->find(place.region);
    auto in_use = region->hold();
    const transport::Memory& memory = region->memory();
    batch.add(form.type, form.shard, memory.data + place.offset, memory.device,
              part != nullptr ? *part : form.shard.selection);
    if (memory.device.is_gpu()) held.try_emplace(region, std::move(in_use));
  }
  return batch.flush();
}

void PublicationDigests::validate(std::span<const EntryPart> parts) const {
  for (const auto& [entry, part] : parts) {
    if (entry >= manifest_->size()) invalid("a manifest has no entry {}", entry);
    if (part != nullptr) layout::validate(*part, manifest_->form(entry).type.shape);
  }
}

std::vector<std::uint64_t> PublicationDigests::measure_parts(
    std::span<const EntryPart> parts) const {
  validate(parts);
  return measure(parts);
}

void PublicationDigests::record_all(std::size_t first, std::size_t end) {
  const std::lock_guard lock(mutex_);
  std::vector<EntryPart> wholes;
  for (std::size_t entry = first; entry < std::min(end, manifest_->size()); ++entry) {
    if (!known_.contains(entry)) wholes.push_back({entry});
  }
  const std::vector<std::uint64_t> sums = measure(wholes);
  for (std::size_t i = 0; i < sums.size(); ++i) known_.emplace(wholes[i].entry, Known{sums[i]});
}

void PublicationDigests::record(std::size_t entry, std::optional<std::uint64_t> digest) {
  if (!digest) {
    record_all(entry, entry + 1);
    return;
  }
  const std::lock_guard lock(mutex_);
  known_.try_emplace(entry, Known{*digest});
}

bool PublicationDigests::has_all() {
  const std::lock_guard lock(mutex_);
  return known_.size() == manifest_->size();
}

std::optional<std::size_t> PublicationDigests::first_changed(
    std::span<const EntryPart> wholes, const std::function<void()>& before_pass) const {
  const std::vector<std::uint64_t> sums = measure(wholes, before_pass);
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] != known_.at(wholes[i].entry).whole) return wholes[i].entry;
  }
  return {};
}

std::optional<std::size_t> PublicationDigests::find_change(std::size_t first, std::size_t end) {
  const std::lock_guard lock(mutex_);
  std::vector<EntryPart> wholes;
  for (auto known = known_.lower_bound(first); known != known_.end() && known->first < end;
       ++known) {
    wholes.push_back({known->first});
  }
  return first_changed(wholes);
}

std::vector<std::uint64_t> PublicationDigests::part_digests(
    std::span<const EntryPart> parts, const std::function<void()>& before_pass) {
  validate(parts);
  const std::lock_guard lock(mutex_);
  std::vector<std::uint64_t> sums(parts.size());
  std::vector<EntryPart> passes;
  std::map<std::size_t, std::size_t> new_wholes;             // The pass of each, by entry.
  std::vector<std::pair<std::size_t, std::size_t>> awaited;  // A part, and its pass.
  std::vector<EntryPart> rechecked;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const auto& [entry, part] = parts[i];
    const auto known = known_.find(entry);
    const bool is_known = known != known_.end();
    if (!is_known && new_wholes.try_emplace(entry, passes.size()).second) passes.push_back({entry});
    if (part == nullptr || *part == manifest_->form(entry).shard.selection) {
      if (is_known) {
        sums[i] = known->second.whole;
      } else {
        awaited.emplace_back(i, new_wholes.at(entry));
      }
    } else if (is_known && known->second.parts.contains(part->intervals)) {
      sums[i] = known->second.parts.at(part->intervals);
    } else {
      awaited.emplace_back(i, passes.size());
      passes.push_back(parts[i]);
      if (is_known && (rechecked.empty() || rechecked.back().entry != entry)) {
        rechecked.push_back({entry});
      }
    }
  }

  const std::vector<std::uint64_t> measured = measure(passes, before_pass);
  if (const auto changed = first_changed(rechecked, before_pass)) {
    fail(ErrorCode::VerifyFailed,
         "'{}' has changed since it was published; change it only within an update",
         manifest_->key(*changed));
  }
  for (std::size_t i = 0; i < passes.size(); ++i) {
    Known& known = known_[passes[i].entry];
    if (passes[i].part == nullptr) {
      known.whole = measured[i];
    } else if (known.parts.size() < kMaxPartsKept) {
      known.parts.emplace(passes[i].part->intervals, measured[i]);
    }
  }
  for (const auto& [part, pass] : awaited) sums[part] = measured[pass];
  return sums;
}

wire::DigestsT answer(const wire::DigestRequestT& request,
                      std::span<PublicationDigests* const> held,
                      const std::function<void()>& before_pass) {
  std::map<ManifestId, PublicationDigests*> by_manifest;
  for (PublicationDigests* digests : held) by_manifest.emplace(digests->manifest().id, digests);
  wire::DigestsT reply;
  for (auto next = request.parts.begin(); next != request.parts.end();) {
    const auto digests = by_manifest.find((*next)->manifest);
    if (digests == by_manifest.end()) invalid("a digest was asked for of something not leased");
    std::deque<layout::Selection> selections;
    std::vector<PublicationDigests::EntryPart> parts;
    for (; next != request.parts.end() && (*next)->manifest == digests->first; ++next) {
      parts.push_back(
          {(*next)->entry, &selections.emplace_back(unflatten((*next)->selection, false))});
    }
    std::ranges::copy(digests->second->part_digests(parts, before_pass),
                      std::back_inserter(reply.sums));
  }
  return reply;
}

}  // namespace shardwire::engine
