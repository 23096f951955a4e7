#include "engine/memory/publication_digests.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/tensor/tensor.hpp"
#include "gpu/gather.hpp"
#include "layout/host_copy.hpp"
#include "transport/region_table.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kMaxPartsKept = 1024;

}  // namespace

std::uint64_t digest_of(const TensorType& type, const layout::Shard& shard, const std::byte* base,
                        const layout::Selection& part) {
  const auto unit = static_cast<std::int64_t>(element_size(type.dtype));
  const layout::Shard whole{layout::select(Whole{}, type.shape), 0,
                            dense_strides(type.shape, unit)};
  const layout::Source source{&shard};
  std::uint64_t sum = 0;
  for (const auto& planned :
       layout::Planner().plan(type.shape, unit, whole, {&source, 1}, part, {})) {
    gpu::visit_on_host(planned.copy, base, [&](const StridedCopy& copy, const std::byte* host) {
      sum += layout::digest_on_host(copy, host);
    });
  }
  return sum;
}

std::uint64_t PublicationDigests::measure(std::size_t entry, const layout::Selection* part) const {
  const Form& form = manifest_->form(entry);
  if (form.is_empty()) return 0;
  const Place& place = manifest_->place(buffer_, entry);
  const auto region = regions_->find(place.region);
  const auto in_use = region->hold();
  return digest_of(form.type, form.shard, region->memory().data + place.offset,
                   part != nullptr ? *part : form.shard.selection);
}

std::uint64_t PublicationDigests::measure_part(std::size_t entry,
                                               const layout::Selection& part) const {
  layout::validate(part, manifest_->form(entry).type.shape);
  return measure(entry, &part);
}

void PublicationDigests::record_all() {
  for (std::size_t entry = 0; entry < manifest_->size(); ++entry) record(entry);
}

void PublicationDigests::record(std::size_t entry, std::optional<std::uint64_t> digest) {
  const std::lock_guard lock(mutex_);
  known_.try_emplace(entry, Known{digest ? *digest : measure(entry, nullptr)});
}

bool PublicationDigests::has_all() {
  const std::lock_guard lock(mutex_);
  return known_.size() == manifest_->size();
}

std::optional<std::size_t> PublicationDigests::find_change(std::size_t first, std::size_t end) {
  const std::lock_guard lock(mutex_);
  for (auto known = known_.lower_bound(first); known != known_.end() && known->first < end;
       ++known) {
    if (measure(known->first, nullptr) != known->second.whole) return known->first;
  }
  return {};
}

std::vector<std::uint64_t> PublicationDigests::part_digests(
    std::size_t entry, std::span<const layout::Selection> parts,
    const std::function<void()>& before_pass) {
  if (entry >= manifest_->size()) invalid("a manifest has no entry {}", entry);
  const Form& held = manifest_->form(entry);
  const auto pass = [&](const layout::Selection* part) {
    before_pass();
    return measure(entry, part);
  };
  const std::lock_guard lock(mutex_);
  const bool recorded_before = known_.contains(entry);
  if (!recorded_before) known_.emplace(entry, Known{pass(nullptr)});
  Known& known = known_.at(entry);

  std::vector<std::uint64_t> sums;
  decltype(known.parts) measured;
  for (const layout::Selection& part : parts) {
    layout::validate(part, held.type.shape);
    if (part == held.shard.selection) {
      sums.push_back(known.whole);
    } else if (const auto kept = known.parts.find(part.intervals); kept != known.parts.end()) {
      sums.push_back(kept->second);
    } else {
      sums.push_back(measured[part.intervals] = pass(&part));
    }
  }
  if (recorded_before && !measured.empty() && pass(nullptr) != known.whole) {
    fail(ErrorCode::VerifyFailed,
         "'{}' has changed since it was published; change it only within an update",
         manifest_->key(entry));
  }
  if (known.parts.size() + measured.size() <= kMaxPartsKept) known.parts.merge(measured);
  return sums;
}

wire::DigestsT answer(const wire::DigestRequestT& request,
                      std::span<PublicationDigests* const> held,
                      const std::function<void()>& before_pass) {
  std::map<ManifestId, PublicationDigests*> by_manifest;
  for (PublicationDigests* digests : held) by_manifest.emplace(digests->manifest().id, digests);
  wire::DigestsT reply;
  for (auto next = request.parts.begin(); next != request.parts.end();) {
    const wire::DigestPartT& first = **next;
    const auto digests = by_manifest.find(first.manifest);
    if (digests == by_manifest.end()) invalid("a digest was asked for of something not leased");
    std::vector<layout::Selection> parts;
    for (; next != request.parts.end(); ++next) {
      if ((*next)->manifest != first.manifest || (*next)->entry != first.entry) break;
      parts.push_back(unflatten((*next)->selection, false));
    }
    std::ranges::copy(digests->second->part_digests(first.entry, parts, before_pass),
                      std::back_inserter(reply.sums));
  }
  return reply;
}

}  // namespace shardwire::engine
