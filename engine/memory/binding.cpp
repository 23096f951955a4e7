#include "engine/memory/binding.hpp"

#include <algorithm>
#include <deque>
#include <numeric>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/random.hpp"
#include "engine/memory/casts.hpp"
#include "engine/quantize/quantized_keys.hpp"

namespace shardwire::engine {
namespace {

void check_shards_agree(const Manifest& manifest) {
  std::map<layout::Selection, std::uint32_t> earlier;
  for (std::uint32_t first = 0, entry = 1; entry < manifest.size(); ++entry) {
    const std::string& key = manifest.key(entry);
    if (key != manifest.key(first)) {
      first = entry;
      earlier.clear();
      continue;
    }
    const Form& form = manifest.form(entry);
    if (form.type != manifest.form(first).type) {
      invalid("the parts have '{}' as {} and as {}", key, to_string(manifest.form(first).type),
              to_string(form.type));
    }
    earlier.try_emplace(manifest.form(first).shard.selection, first);
    const std::uint32_t same = earlier.try_emplace(form.shard.selection, entry).first->second;
    if (!form.is_empty() && !Entry{&manifest, entry}.is_tied_to({&manifest, same})) {
      invalid("the parts have {} of '{}' twice", layout::to_string(form.shard.selection), key);
    }
  }
}

/// A share that is served wholly from copies stays readable while its tensors change. That is worth
/// the memory if most of it is copied anyway.
bool is_mostly_cast(const std::vector<Part>& parts, const std::vector<DType>& dtypes) {
  std::int64_t lead = 0;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    lead += parts[i].tensor.num_bytes() * (dtypes[i] != parts[i].tensor.dtype ? 1 : -1);
  }
  return lead > 0;
}

}  // namespace

Binding::Binding(datapath::DataPath& data_path, const std::vector<Part>& parts,
                 const ShareOptions& options)
    : part_count_(parts.size()),
      settings_(options.quantize),
      gpus_(gpus_of(parts)),
      manifest_{.id = ManifestId{random_id()}, .owner = data_path.address()} {
  std::vector<CheckedPart> checked_parts;
  checked_parts.reserve(parts.size());
  for (const Part& part : parts) checked_parts.push_back(check_part(part));
  Casts casts = choose_casts(parts, options);
  manifest_.unmatched_overrides = std::move(casts.unmatched);
  std::vector<layout::Footprint> views = footprints_of(parts);
  const std::vector<std::size_t> aliases = find_aliases(views);
  QuantizedKeys quantized = choose_quantized(parts, aliases, options);
  manifest_.unmatched_quantized = quantized.unmatched;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (quantized.chosen[i]) casts.dtypes[i] = DType::Float8E4M3;
  }
  const bool copies_all = options.copy || options.delta || is_mostly_cast(parts, casts.dtypes);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const bool copied =
        copies_all || part.snapshot || part.temporary || casts.dtypes[i] != part.tensor.dtype;
    checked_parts[i].form.per_rank = part.snapshot;
    bound_.push_back(
        {.part = part, .copied = copied, .alias_of = aliases[i], .device = device_of(views[i])});
    if (!copied) continue;
    bound_.back().part.tensor.owner.reset();
    views[i] = no_view();
  }
  std::optional<BlockLayout> blocks;
  if (settings_) blocks = add_scales(quantized.chosen, checked_parts, casts.dtypes, views);
  lay_out_copies(checked_parts, casts.dtypes);
  in_place_ = extents_of(views);
  for (std::size_t i = 0; i < bound_.size(); ++i) {
    checked_parts[i].form.outlasts_retract = bound_[i].copied && is_partly_copied();
  }
  manifest_.buffers = options.copy ? options.max_snapshots : 1;
  buffers_.resize(options.copy ? 2 : 1);
  for (Buffer& buffer : buffers_) buffer = allocate_buffer(data_path);
  if (options.delta) tracker_.emplace();
  const auto registered = register_views(data_path, views, datapath::Access::Published, watch_);
  fill_manifest(checked_parts, registered);
  is_small_ = digest_cost_of_all() <= kCheapDigests;
  if (!blocks) return;
  quantized_ = std::make_shared<const QuantizedShards>(
      QuantizedShards{std::move(*blocks), std::move(quantized.unmatched), manifest_.keys});
}

BlockLayout Binding::add_scales(const std::vector<bool>& chosen,
                                std::vector<CheckedPart>& checked_parts, std::vector<DType>& dtypes,
                                std::vector<layout::Footprint>& views) {
  const BlockShape block = settings_.value().block;
  std::vector<BlockLayout::Shard> shards;
  for (std::size_t i = 0; i < part_count_; ++i) {
    if (!chosen[i]) continue;
    Form& form = checked_parts[i].form;
    shards.push_back({bound_[i].part.key, form.type.shape, form.shard.selection, form.type.dtype,
                      form.shard.strides});
    // Codes are row-major, and take no gradient.
    form.dim_order.clear();
    form.properties = {};
    CheckedPart scales = scales_of(form, block);
    bound_[i].scales = bound_.size();
    bound_.push_back({.part = {bound_[i].part.key + std::string(kScaleSuffix),
                               {.dtype = DType::Float32, .shape = scales.view.shape}},
                      .copied = true,
                      .alias_of = bound_.size(),
                      .device = bound_[i].device});
    checked_parts.push_back(std::move(scales));
    dtypes.push_back(DType::Float32);
    views.push_back(no_view());
  }
  return {std::move(shards), block};
}

void Binding::lay_out_copies(std::vector<CheckedPart>& checked_parts,
                             const std::vector<DType>& dtypes) {
  for (std::size_t i = 0; i < checked_parts.size(); ++i) {
    Bound& bound = bound_[i];
    if (!bound.copied) continue;
    const std::int64_t size = checked_parts[i].store_as(dtypes[i]);
    const CheckedPart& checked = checked_parts[i];
    const CheckedPart& alias_of = checked_parts[bound.alias_of];
    // Tied weights are copied once.
    if (bound_[bound.alias_of].takes_copy && alias_of.form.type.dtype == checked.form.type.dtype &&
        bound_[bound.alias_of].part.tensor.dtype == bound.part.tensor.dtype &&
        alias_of.form.shard.strides == checked.form.shard.strides) {
      bound.offset = bound_[bound.alias_of].offset;
    } else if (size > 0) {
      std::int64_t& end = buffer_sizes_[bound.device];
      bound.takes_copy = true;
      bound.offset = end;
      end = round_up(checked_add(end, size), kCacheLineBytes);
    }
  }
}

void Binding::fill_manifest(const std::vector<CheckedPart>& checked_parts,
                            const std::vector<Registered>& registered) {
  std::vector<std::size_t> order(checked_parts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {},
                           [&](std::size_t i) -> const std::string& { return bound_[i].part.key; });
  std::vector<Manifest::Shard> shards;
  for (const std::size_t i : order) {
    bound_[i].entry = shards.size();
    shards.push_back({bound_[i].part.key, &checked_parts[i].form});
    if (registered[i].region) regions_.push_back(registered[i].region);
  }
  std::ranges::sort(regions_);
  regions_.erase(std::unique(regions_.begin(), regions_.end()), regions_.end());

  // The places of buffers that may come later are filled in then.
  const std::size_t count = order.size();
  std::vector<Place> places(manifest_.buffers * count);
  std::vector<const datapath::Region*> regions(buffers_.size() * count);
  for (std::size_t entry = 0; entry < count; ++entry) {
    const auto& [region, offset] = registered[order[entry]];
    regions[entry] = region.get();
    places[entry] = {region ? region->id() : 0, offset};
  }
  for (std::size_t buffer = 0; buffer < buffers_.size(); ++buffer) {
    place_copies(buffers_[buffer], std::span(regions).subspan(buffer * count, count),
                 std::span(places).subspan(buffer * count, count));
  }
  manifest_.fill(shards, std::move(places));
  check_shards_agree(manifest_);
  encode_known_places();
  for (std::uint32_t buffer = 0; buffer < buffers_.size(); ++buffer) {
    samplers_.push_back(std::make_shared<Sampler>(
        manifest_, buffer, std::span(regions).subspan(buffer * count, count)));
  }
}

Binding::Buffer Binding::allocate_buffer(datapath::DataPath& data_path) const {
  Buffer buffer;
  for (const auto& [device, size] : buffer_sizes_) {
    buffer[device] = data_path.volume_memory(device).allocate(size);
  }
  return buffer;
}

void Binding::place_copies(const Buffer& buffer, std::span<const datapath::Region*> regions,
                           std::span<Place> places) const {
  for (const Bound& bound : bound_) {
    const auto block = buffer.find(bound.device);
    if (!bound.copied || block == buffer.end()) continue;
    regions[bound.entry] = block->second.region.get();
    places[bound.entry] = {block->second.region->id(), block->second.offset + bound.offset};
  }
}

void Binding::encode_known_places() {
  encoded_places_ = std::make_shared<const Bytes>(
      encode_places(std::span(manifest_.places).first(buffers_.size() * bound_.size())));
}

void Binding::add_buffer(datapath::DataPath& data_path) {
  if (const auto on_host = buffer_sizes_.find(Device{}); on_host != buffer_sizes_.end()) {
    check_free_memory(on_host->second, "a further snapshot");
  }
  Buffer buffer = allocate_buffer(data_path);
  const auto number = static_cast<std::uint32_t>(buffers_.size());
  std::vector<const datapath::Region*> regions(bound_.size());
  place_copies(buffer, regions,
               std::span(manifest_.places).subspan(number * bound_.size(), bound_.size()));
  samplers_.push_back(std::make_shared<Sampler>(manifest_, number, regions));
  buffers_.push_back(std::move(buffer));
  encode_known_places();
}

std::int64_t Binding::digest_cost_of_all() const {
  std::int64_t cost = 0;
  for (const Bound& bound : bound_) {
    cost += digest_cost(bound.device.is_gpu() ? kCheapDigests : bound.part.tensor.num_bytes());
  }
  return cost;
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
  if (parts.size() != part_count_) return false;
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
         std::ranges::equal(find_aliases(footprints_of(parts)),
                            std::span(bound_).first(part_count_), {}, {}, &Bound::alias_of);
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

std::shared_ptr<const datapath::Changes> Binding::snapshot(const std::vector<Part>& parts,
                                                           std::uint32_t buffer,
                                                           std::uint64_t version,
                                                           net::Reactor& reactor,
                                                           const CombineMaxima& combine) {
  std::deque<layout::Footprint> views;
  std::vector<Snapshot> snapshots;
  const auto add = [&](const Bound& bound, const TensorView& source) -> std::optional<std::size_t> {
    if (!bound.takes_copy) return {};
    std::byte* region = buffers_[buffer].at(bound.device).region->data();
    snapshots.push_back(
        {&views.emplace_back(footprint_of(source)), source.dtype, &manifest_.form(bound.entry),
         region + manifest_.place(buffer, bound.entry).offset, manifest_.key(bound.entry)});
    return snapshots.size() - 1;
  };
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (!bound_[i].scales) add(bound_[i], parts[i].tensor);
  }
  const std::size_t plain = snapshots.size();
  std::vector<QuantizedSnapshot> quantized;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (const auto scales = bound_[i].scales) {
      quantized.push_back({add(bound_[i], parts[i].tensor), add(bound_[*scales], parts[i].tensor)});
    }
  }
  if (tracker_) tracker_->begin(snapshots);
  take_snapshots(std::span(snapshots).first(plain), reactor);
  if (settings_) {
    Encoding encoding(quantized_->layout, *settings_, memory_of(quantized, snapshots), reactor);
    combine(encoding.maxima());
    encoding.finish();
  }
  return tracker_ ? tracker_->finish(version) : nullptr;
}

}  // namespace shardwire::engine
