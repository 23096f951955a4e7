#include "datapath/peers/slot_filling.hpp"

#include <algorithm>
#include <map>
#include <optional>

#include "datapath/cost_model.hpp"
#include "datapath/delta/codec.hpp"
#include "gpu/copy.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::datapath {
namespace {

void prefetch_ahead(const transport::RequestedCopies& request, std::size_t item) {
  if (request.on_gpu || item + (2 * layout::kCopiesAhead) >= request.items.size()) return;
  // A region says where it lies, so it is fetched earlier still.
  const auto* far = request.regions[request.items[item + (2 * layout::kCopiesAhead)].region].get();
  __builtin_prefetch(far);
  __builtin_prefetch(reinterpret_cast<const std::byte*>(far) + kCacheLineBytes);
  const auto& [region, pattern, offset] = request.items[item + layout::kCopiesAhead];
  layout::prefetch(request.patterns[pattern].copy, layout::Side::Source,
                   request.regions[region]->memory().data + offset);
}

void gather(const transport::RequestedCopies& request, Region& slot) {
  std::map<const transport::PublishedRegion*, std::shared_lock<std::shared_mutex>> gpu_holds;
  std::map<Device, std::vector<gpu::Copy>> on_gpus;
  std::int64_t filled = 0;
  for (auto item = request.items.begin(); item != request.items.end();) {
    const std::uint32_t number = item->region;
    const transport::PublishedRegion& region = *request.regions[number];
    const transport::Memory& source = region.memory();
    auto hold = gpu_holds.contains(&region) ? std::shared_lock<std::shared_mutex>() : region.hold();
    for (; item != request.items.end() && item->region == number; ++item) {
      prefetch_ahead(request, item - request.items.begin());
      const auto& [copy, bytes] = request.patterns[item->pattern];
      const std::byte* from = source.data + item->offset;
      if (source.device.is_gpu()) {
        on_gpus[source.device].push_back({from, slot.seen_from(source.device) + filled, copy});
      } else {
        layout::copy_on_host(copy, from, slot.data() + filled);
      }
      filled += bytes;
    }
    if (source.device.is_gpu()) gpu_holds.try_emplace(&region, std::move(hold));
  }
  for (const auto& [device, copies] : on_gpus) gpu::run_copies(device, copies);
}

/// Replaces the runs in `slot` by their delta. Returns its size, unless that would be no less.
std::optional<std::int64_t> encode(const transport::RequestedCopies& request,
                                   const SlotOrder& order, std::byte* slot) {
  if (order.bases == 0) return 0;
  thread_local std::vector<std::byte> delta(kSlotBytes);
  DeltaEncoder encoder(*order.changes, order.bases, slot, std::span(delta).first(request.bytes));
  for (const auto& [region, pattern, offset] : request.items) {
    encoder.add(request.patterns[pattern].copy, request.regions[region]->memory().data + offset);
    if (!encoder.fits()) return {};
  }
  std::copy_n(delta.begin(), encoder.size(), slot);
  return encoder.size();
}

}  // namespace

wire::SlotT fill_slot(const transport::RequestedCopies& request, const SlotOrder& order,
                      Region& slot) {
  // Even for a delta: its digest takes all values, and is fastest once they are in the cache.
  gather(request, slot);
  wire::SlotT filled{.bytes = request.bytes};
  if (order.packing == wire::Packing::Plain) return filled;
  filled.digest = layout::digest_on_host({.run_length = request.bytes}, slot.data());
  if (order.packing != wire::Packing::Delta) return filled;
  const std::optional<std::int64_t> size = encode(request, order, slot.data());
  filled.is_delta = size.has_value();
  filled.bytes = size.value_or(request.bytes);
  return filled;
}

}  // namespace shardwire::datapath
