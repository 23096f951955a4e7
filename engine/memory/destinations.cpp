#include "engine/memory/destinations.hpp"

#include <algorithm>
#include <utility>

#include "core/checked.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"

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
TensorView destination_for(const Request& request, const Form& source,
                           const layout::Selection& selection) {
  const TensorType& type = source.type;
  const Shape shape = layout::local_shape(selection);
  if (!request.out) {
    const Device device = type.kind == ValueKind::Bytes ? Device{} : request.device;
    TensorView tensor = allocate_tensor(shape, type.dtype, device);
    tensor.properties = source.properties;
    const bool ordered = source.dim_order.size() == shape.size();
    tensor.strides =
        dense_strides(shape, 1, ordered ? source.dim_order : std::vector<std::size_t>{});
    return tensor;
  }
  if (request.out->dtype != type.dtype) {
    invalid(
        "the source is {}, but the destination is {}; read into a tensor of the same dtype, give "
        "share() the dtype to publish in, or subscribe with cast=True if both are floating",
        to_string(type.dtype), to_string(request.out->dtype));
  }
  if (request.out->shape != shape) {
    invalid("the slice {} of {} has shape {}, but the destination has shape {}",
            layout::to_string(selection), format_shape(type.shape), format_shape(shape),
            format_shape(request.out->shape));
  }
  return *request.out;
}

}  // namespace

std::vector<std::size_t> check_destinations(std::span<const Request> requests) {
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
  std::vector<std::size_t> aliases = find_aliases(views);
  for (std::size_t i = 0; i < views.size(); ++i) {
    if (aliases[i] != i) views[i] = no_view();
  }
  if (const auto pair = layout::find_overlap(views)) {
    invalid("the destinations of '{}' and '{}' overlap", owners[pair->first]->key,
            owners[pair->second]->key);
  }
  return aliases;
}

Destinations::Destinations(datapath::DataPath& data_path, std::span<const Request> requests,
                           std::span<const Located> located,
                           std::shared_ptr<datapath::RemapWatch> watch, const StagedParts* staged)
    : targets_(requests.size()), watch_(std::move(watch)) {
  std::vector<layout::Footprint> views(requests.size(), no_view());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const Request& request = requests[i];
    Target& target = targets_[i];
    target.key = request.key;
    if (!located[i].sharding) continue;
    const Form& source = located[i].first();
    reading(request.key, [&] {
      if (request.global_shape && *request.global_shape != source.type.shape) {
        invalid("its global shape is {}, not {}", format_shape(source.type.shape),
                format_shape(*request.global_shape));
      }
      target.type = source.type;
      target.shard.selection = layout::select(request.slice, source.type.shape);
      target.value = {destination_for(request, source, target.shard.selection), source.type.kind,
                      located[i].version};
      views[i] = footprint_of(target.value.tensor);
    });
  }
  const auto registered = register_views(data_path, views, datapath::Access::Destination, watch_);
  const std::vector<std::size_t> aliases =
      staged != nullptr ? staged->aliases() : find_aliases(views);
  std::vector<datapath::Destination> starts(requests.size());
  for (std::size_t i = 0; i < requests.size(); ++i) {
    Target& target = targets_[i];
    target.alias_of = aliases[i];
    target.region = registered[i].region;
    if (!target.region) continue;
    if (target.region->device().is_gpu()) gpu_regions_.insert(target.region);
    const Tracking& tracking = target.value.tensor.tracking;
    if (tracking.storage != nullptr) tracked_.emplace_back(tracking, i);
    target.shard.offset = registered[i].offset;
    target.shard.strides = std::move(views[i].strides);
    total_bytes_ = checked_add(total_bytes_, bytes_of(i));
    starts[i] = {target.region, target.shard.offset};
    starts[i].is_reused = staged != nullptr && !staged->lasts(i);
  }
  starts_ = std::make_shared<const std::vector<datapath::Destination>>(std::move(starts));
}

std::int64_t Destinations::bytes_of(std::size_t target) const {
  const Target& filled = targets_[target];
  return filled.region && filled.alias_of == target ? filled.value.tensor.num_bytes() : 0;
}

void Destinations::check_in_place() const {
  for (const auto& [tracking, target] : tracked_) {
    if (!tracking.has_moved()) continue;
    invalid("the destination of '{}' was freed or moved while the read was waiting; read again",
            targets_[target].key);
  }
}

void Destinations::begin_write() const {
  check_in_place();
  for (const auto& [tracking, target] : tracked_) count_write(tracking);
}

bool Destinations::fit(std::span<const Located> located) const {
  return std::ranges::equal(targets_, located, [](const Target& target, const Located& source) {
    return source.sharding ? target.type == source.first().type : !target.type;
  });
}

bool Destinations::is_stale() const {
  return (watch_ && watch_->is_stale()) ||
         std::ranges::any_of(gpu_regions_, &datapath::Region::is_stale);
}

}  // namespace shardwire::engine
