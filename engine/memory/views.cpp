#include "engine/memory/views.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <numeric>

#include "core/checked.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "gpu/streams.hpp"
#include "layout/copies.hpp"

namespace shardwire::engine {
namespace {

/// The smallest page size: two bytes on one such page are on one page of any larger size too.
constexpr std::int64_t kPageBytes = 4096;

layout::Extent extent_of(const layout::Footprint& view) {
  StridedCopy copy{.source_offset = view.address, .run_length = view.element_size};
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    copy.loops.push_back({view.shape[dim], view.strides[dim]});
  }
  return layout::extent(copy, layout::Side::Source);
}

std::vector<std::size_t> indices_of_filled(std::span<const layout::Footprint> views) {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < views.size(); ++i) {
    if (count_elements(views[i].shape) > 0) indices.push_back(i);
  }
  return indices;
}

template <class Item, class Data>
std::set<Device> gpus_using(std::span<const Item> items, const Data& data_of) {
  std::set<Device> devices;
  for (const Item& item : items) devices.insert(gpu::user_of(data_of(item)));
  devices.erase(Device{});
  return devices;
}

/// Null unless GPU memory is mapped there.
const void* end_of_allocation(const void* data) {
  const void* end = nullptr;
  attempt([&] {
    const gpu::Allocation allocation = gpu::find_allocation(static_cast<const std::byte*>(data), 1);
    end = allocation.data + allocation.size;
  });
  return end;
}

/// The memory that a view needs registered.
struct Claim {
  Device device;
  layout::Extent extent;
  std::size_t view = 0;

  [[nodiscard]] std::byte* data() const { return std::bit_cast<std::byte*>(extent.begin); }
};

/// In order of address. On a GPU a view claims its whole allocation, which is mostly that of the
/// view before it, and then the driver need not be asked.
std::vector<Claim> claims_of(std::span<const layout::Footprint> views) {
  std::vector<Claim> claims;
  for (const std::size_t i : indices_of_filled(views)) {
    claims.push_back({.extent = extent_of(views[i]), .view = i});
  }
  std::ranges::sort(claims, {}, [](const Claim& claim) { return claim.extent.begin; });
  Claim known;
  for (Claim& claim : claims) {
    if (claim.extent.begin < known.extent.begin || claim.extent.end > known.extent.end) {
      if (!device_of(views[claim.view]).is_gpu()) continue;
      const gpu::Allocation allocation = gpu::find_allocation(claim.data(), claim.extent.size());
      known.device = allocation.device;
      known.extent.begin = std::bit_cast<std::int64_t>(allocation.data);
      known.extent.end = known.extent.begin + allocation.size;
    }
    claim.device = known.device;
    claim.extent = known.extent;
  }
  return claims;
}

std::shared_ptr<datapath::Region> region_for(datapath::DataPath& data_path, const Claim& claim,
                                             datapath::Access access,
                                             const std::shared_ptr<datapath::RemapWatch>& watch) {
  const std::int64_t size = claim.extent.size();
  if (access == datapath::Access::Published) {
    if (auto region = data_path.volume_memory(claim.device).find(claim.data(), size)) return region;
  }
  if (!claim.device.is_gpu()) return data_path.register_memory(claim.data(), size, access, watch);
  return data_path.gpu_regions().of(gpu::find_allocation(claim.data(), size), access);
}

}  // namespace

layout::Footprint footprint_of(const TensorView& view) {
  layout::Footprint footprint{std::bit_cast<std::int64_t>(view.data),
                              static_cast<std::int64_t>(element_size(view.dtype)), view.shape,
                              byte_strides(view)};
  // The stride of a dim of one element means nothing, and would hide that two views are the same.
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (view.shape[dim] == 1) footprint.strides[dim] = 0;
  }
  if (extent_of(footprint).begin < 0) {
    invalid("the strides {} reach below address 0", format_shape(view.strides));
  }
  return footprint;
}

std::vector<layout::Footprint> footprints_of(std::span<const Part> parts) {
  std::vector<layout::Footprint> views;
  views.reserve(parts.size());
  for (const Part& part : parts) views.push_back(footprint_of(part.tensor));
  return views;
}

std::vector<std::size_t> find_aliases(std::span<const layout::Footprint> views) {
  std::vector<std::size_t> order = indices_of_filled(views);
  std::ranges::stable_sort(order,
                           [&](auto left, auto right) { return views[left] < views[right]; });
  std::vector<std::size_t> aliases(views.size());
  std::iota(aliases.begin(), aliases.end(), 0);
  for (std::size_t i = 1; i < order.size(); ++i) {
    if (views[order[i]] == views[order[i - 1]]) aliases[order[i]] = aliases[order[i - 1]];
  }
  return aliases;
}

std::vector<layout::Extent> extents_of(std::span<const layout::Footprint> views) {
  std::vector<layout::Extent> each;
  for (const std::size_t i : indices_of_filled(views)) each.push_back(extent_of(views[i]));
  std::ranges::sort(each, {}, &layout::Extent::begin);
  std::vector<layout::Extent> joined;
  for (const layout::Extent& extent : each) {
    if (joined.empty() || joined.back().end < extent.begin) joined.push_back(extent);
    joined.back().end = std::max(joined.back().end, extent.end);
  }
  return joined;
}

Device device_of(const layout::Footprint& view) {
  if (count_elements(view.shape) == 0) return {};
  return shardwire::device_of(std::bit_cast<const void*>(view.address));
}

std::set<Device> gpus_of(std::span<const Part> parts) {
  return gpus_using(parts, [](const Part& part) { return part.tensor.data; });
}

std::set<Device> gpus_of(std::span<const Request> requests) {
  return gpus_using(
      requests, [](const Request& request) { return request.out ? request.out->data : nullptr; });
}

void GpuParts::bind(std::span<const Part> parts) {
  probes_.clear();
  if (parts.empty()) return;
  std::map<const void*, std::string> keys;
  for (const Part& part : parts) {
    const void* data = part.tensor.data;
    if (part.tensor.num_elements() == 0) continue;
    const auto known = keys_.find(data);
    if (shardwire::device_of(data).is_gpu() || (known != keys_.end() && known->second == part.key))
      keys.emplace(data, part.key);
  }
  keys_ = std::move(keys);
  const void* end = nullptr;
  for (const auto& [data, key] : keys_) {
    if (data < end) continue;
    probes_.push_back(data);
    if (const void* found = end_of_allocation(data)) end = found;
  }
}

void GpuParts::check_mapped() const {
  for (const void* data : probes_) {
    if (end_of_allocation(data) != nullptr) continue;
    invalid("the GPU memory of '{}' has been freed or is asleep; wake it up first", keys_.at(data));
  }
}

std::vector<Registered> register_views(datapath::DataPath& data_path,
                                       std::span<const layout::Footprint> views,
                                       datapath::Access access,
                                       const std::shared_ptr<datapath::RemapWatch>& watch) {
  const bool published = access == datapath::Access::Published;
  const std::vector<Claim> claims = claims_of(views);
  for (const Claim& claim : claims) {
    if (watch && !claim.device.is_gpu()) watch->add(claim.data(), claim.extent.size());
  }
  const auto is_callers = [&](const Claim& claim) {
    return !claim.device.is_gpu() &&
           !data_path.volume_memory().find(claim.data(), claim.extent.size());
  };
  std::vector<Registered> registered(views.size());
  for (auto first = claims.begin(); first != claims.end();) {
    Claim joined = *first;
    auto last = first;
    for (; last != claims.end() && last->device == joined.device; ++last) {
      // Peers may read all of a published region, so it takes in no bytes between the views.
      const std::int64_t end = joined.extent.end;
      const bool tight = published || joined.device.is_gpu();
      const bool adjoins = published && last != first && last->extent.begin == end && watch &&
                           is_callers(*first) && is_callers(*last);
      if (!adjoins && last->extent.begin >= (tight ? end : round_up(end, kPageBytes) + 1)) break;
      joined.extent.end = std::max(end, last->extent.end);
    }
    const auto region = region_for(data_path, joined, access, watch);
    for (; first != last; ++first) {
      registered[first->view] = {
          region, views[first->view].address - std::bit_cast<std::int64_t>(region->data())};
    }
  }
  return registered;
}

/// Not an atomic increment, which would stall on each cache miss. Racing writers still change it.
void count_write(const Tracking& tracking) {
  for (std::uint32_t* counter : {tracking.storage_writes, tracking.tensor_writes}) {
    if (counter == nullptr) continue;
    const std::atomic_ref writes(*counter);
    writes.store(writes.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }
}

bool same_form(const Part& left, const Part& right) {
  const TensorView& a = left.tensor;
  const TensorView& b = right.tensor;
  return left.key == right.key && left.slice == right.slice &&
         left.global_shape == right.global_shape && left.snapshot == right.snapshot &&
         left.temporary == right.temporary && left.fallback_key == right.fallback_key &&
         left.whole_layer == right.whole_layer && left.staged == right.staged &&
         a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides &&
         a.properties == b.properties;
}

}  // namespace shardwire::engine
