#include "engine/read_plan.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/checked.hpp"
#include "core/tensor.hpp"
#include "core/text.hpp"
#include "endpoint/transfer.hpp"

namespace shardwire::engine {
namespace {

template <class Step>
auto reading(const std::string& key, const Step& step) {
  try {
    return step();
  } catch (const Error& error) {
    throw in_context(fmt::format("cannot read '{}'", key), error);
  }
}

/// The tensor that a request fills, checked against the source or made to fit it.
TensorView destination_for(const Request& request, const Entry& source,
                           const layout::Selection& selection) {
  const TensorType& type = source.type;
  const Shape shape = layout::local_shape(selection);
  if (!request.out) {
    TensorView tensor = allocate_tensor(shape, type.dtype, request.device);
    tensor.properties = source.properties;
    const bool ordered = source.dim_order.size() == shape.size();
    tensor.strides =
        dense_strides(shape, 1, ordered ? source.dim_order : std::vector<std::size_t>{});
    return tensor;
  }
  if (request.out->dtype != type.dtype) {
    invalid("the source is {}, but the destination is {}; nothing is cast on reading",
            to_string(type.dtype), to_string(request.out->dtype));
  }
  if (request.out->shape != shape) {
    invalid("the slice {} of {} has shape {}, but the destination has shape {}",
            layout::to_string(selection), format_shape(type.shape), format_shape(shape),
            format_shape(request.out->shape));
  }
  return *request.out;
}

/// Whether two keys are one tensor at every volume.
bool same_memory(const Located& left, const Located& right) {
  return std::ranges::equal(left.holders, right.holders, [](const Holder& a, const Holder& b) {
    const bool empty = count_elements(layout::local_shape(a.entry->shard.selection)) == 0;
    return a.entry->type == b.entry->type && a.entry->shard == b.entry->shard &&
           (empty || a.manifest->buffers.front()[a.entry->place] ==
                         b.manifest->buffers.front()[b.entry->place]);
  });
}

}  // namespace

void check_destinations(std::span<const Request> requests) {
  std::vector<layout::Footprint> views;
  std::vector<const Request*> owners;
  for (const Request& request : requests) {
    if (!request.out) continue;
    reading(request.key, [&] {
      if (layout::overlaps_itself(views.emplace_back(footprint_of(*request.out)))) {
        invalid("the destination's elements overlap (shape {}, strides {})",
                format_shape(request.out->shape), format_shape(request.out->strides));
      }
    });
    owners.push_back(&request);
  }
  const std::vector<std::size_t> twins = find_twins(views);
  for (std::size_t i = 0; i < views.size(); ++i) {
    if (twins[i] != i) views[i] = no_view();
  }
  if (const auto pair = layout::find_overlap(views)) {
    invalid("the destinations of '{}' and '{}' overlap", owners[pair->first]->key,
            owners[pair->second]->key);
  }
}

ReadPlan::ReadPlan(endpoint::Endpoint& endpoint, Method method, std::span<const Request> requests,
                   std::span<const Located> located)
    : endpoint_(endpoint),
      method_(method),
      planner_(endpoint.address().id),
      values_(requests.size()) {
  std::vector<layout::Shard> shards(requests.size());
  std::vector<layout::Footprint> views(requests.size(), no_view());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    if (located[i].holders.empty()) continue;
    const Request& request = requests[i];
    const Entry& source = located[i].first();
    reading(request.key, [&] {
      if (request.global_shape && *request.global_shape != source.type.shape) {
        invalid("its global shape is {}, not {}", format_shape(source.type.shape),
                format_shape(*request.global_shape));
      }
      shards[i].selection = layout::select(request.slice, source.type.shape);
      values_[i] = {destination_for(request, source, shards[i].selection), source.type.kind,
                    located[i].version};
      views[i] = footprint_of(values_[i].tensor);
    });
  }
  const auto registered = register_views(endpoint, views, endpoint::Access::Destination);
  const std::vector<std::size_t> twins = find_twins(views);
  std::set<std::size_t> digested;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    if (!registered[i].region) continue;
    if (registered[i].region->device().is_gpu()) gpu_regions_.insert(registered[i].region);
    shards[i].offset = registered[i].offset;
    shards[i].strides = views[i].strides;
    const std::size_t twin = twins[i];
    if (twin == i) {
      add_copies(i, located[i], shards[i], registered[i].region);
    } else if (shards[twin] != shards[i] || !same_memory(located[twin], located[i])) {
      ties_.push_back({twin, i, fmt::format("'{}' and '{}'", requests[twin].key, requests[i].key)});
      add_copies(i, located[i], shards[i], nullptr);
      if (digested.insert(twin).second) add_copies(twin, located[twin], shards[twin], nullptr);
    }
  }
  for (Supplier& supplier : suppliers_) {
    auto& manifests = supplier.manifests;
    std::ranges::sort(manifests);
    manifests.erase(std::unique(manifests.begin(), manifests.end()), manifests.end());
  }
}

bool ReadPlan::is_stale() const {
  return std::ranges::any_of(gpu_regions_, &endpoint::Region::is_stale);
}

ReadPlan::Supplier& ReadPlan::supplier_of(const Holder& holder) {
  const endpoint::PeerAddress& owner = holder.manifest->owner;
  const auto [entry, added] =
      supplier_numbers_.try_emplace({owner.id, holder.member}, suppliers_.size());
  if (added) {
    suppliers_.emplace_back();
    suppliers_.back().owner = owner;
    suppliers_.back().member = holder.member;
  }
  Supplier& supplier = suppliers_[entry->second];
  if (supplier.manifests.empty() || supplier.manifests.back() != holder.manifest) {
    supplier.manifests.push_back(holder.manifest);
  }
  return supplier;
}

void ReadPlan::add_copies(std::size_t value, const Located& located,
                          const layout::Shard& destination,
                          const std::shared_ptr<endpoint::Region>& region) {
  std::vector<layout::Source> sources;
  sources.reserve(located.holders.size());
  for (const Holder& holder : located.holders) {
    const endpoint::PeerAddress& owner = holder.manifest->owner;
    const auto number = owner_numbers_.try_emplace(owner.id, owner_numbers_.size()).first->second;
    sources.push_back(
        {&holder.entry->shard, number, owner.host == endpoint_.address().host ? 0 : 1});
  }
  const TensorType& type = located.first().type;
  const auto unit = static_cast<std::int64_t>(element_size(type.dtype));
  for (layout::PlannedCopy& planned : planner_.plan(type.shape, unit, destination, sources)) {
    const Holder& holder = located.holders[planned.source];
    Supplier& supplier = supplier_of(holder);
    (region ? supplier.reads_ : supplier.digests_)
        .push_back(
            {holder.manifest.get(), holder.entry->place, region, std::move(planned.copy), value});
  }
}

ReadPlan::Supplier::Batches& ReadPlan::batches_of(Supplier& supplier, std::uint32_t buffer) {
  Supplier::Batches& batches = supplier.by_buffer_[buffer];
  if (batches.reads) return batches;
  const auto make = [&](const std::vector<Supplier::Item>& planned) {
    std::vector<endpoint::ReadItem> items;
    items.reserve(planned.size());
    for (const Supplier::Item& item : planned) {
      if (buffer >= item.manifest->buffers.size()) invalid("a lease names an unknown buffer");
      const Place& place = item.manifest->buffers[buffer][item.place];
      items.push_back({place.region, item.destination, item.copy});
      items.back().copy.source_offset = checked_add(item.copy.source_offset, place.offset);
    }
    return std::make_unique<endpoint::Batch>(endpoint_, supplier.owner, std::move(items), method_);
  };
  batches = {make(supplier.reads_), make(supplier.digests_)};
  return batches;
}

std::vector<endpoint::Batch*> ReadPlan::batches(std::span<const std::uint32_t> buffers) {
  std::vector<endpoint::Batch*> batches;
  batches.reserve(suppliers_.size());
  for (std::size_t i = 0; i < suppliers_.size(); ++i) {
    batches.push_back(batches_of(suppliers_[i], buffers[i]).reads.get());
  }
  return batches;
}

void ReadPlan::check_ties(std::span<const std::uint32_t> buffers, const Deadline& deadline) {
  if (ties_.empty()) return;
  std::vector<endpoint::Batch*> batches;
  batches.reserve(suppliers_.size());
  for (std::size_t i = 0; i < suppliers_.size(); ++i) {
    batches.push_back(batches_of(suppliers_[i], buffers[i]).digests.get());
  }
  endpoint::transfer(endpoint_, batches, deadline);
  std::map<std::size_t, std::uint64_t> digests;
  for (std::size_t i = 0; i < suppliers_.size(); ++i) {
    const auto& items = suppliers_[i].digests_;
    for (std::size_t k = 0; k < items.size(); ++k)
      digests[items[k].value] += batches[i]->digests()[k];
  }
  for (const Tie& tie : ties_) {
    if (digests[tie.first] != digests[tie.second]) {
      invalid("{} have one destination, but differ at the source", tie.keys);
    }
  }
}

}  // namespace shardwire::engine
