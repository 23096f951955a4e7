#include "datapath/peers/slot_filling.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "datapath/cost_model.hpp"
#include "datapath/delta/codec.hpp"
#include "gpu/copy.hpp"
#include "gpu/digest.hpp"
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
  std::vector<transport::PublishedRegion::Use> gpu_holds;
  std::map<Device, std::vector<gpu::Copy>> on_gpus;
  std::int64_t filled = 0;
  for (auto item = request.items.begin(); item != request.items.end();) {
    const std::uint32_t number = item->region;
    const transport::PublishedRegion& region = *request.regions[number];
    const transport::Memory& source = region.memory();
    auto hold = region.hold();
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
    if (source.device.is_gpu()) gpu_holds.push_back(std::move(hold));
  }
  for (const auto& [device, copies] : on_gpus) gpu::run_copies(device, copies);
}

/// Writes the delta of the runs in `values` to `out`, with only room for them if that is null.
/// Returns its size, unless that would be no less than theirs.
std::optional<std::int64_t> encode(const transport::RequestedCopies& request,
                                   const SlotOrder& order, const std::byte* values,
                                   std::byte* out) {
  if (order.bases == 0) return 0;
  DeltaEncoder encoder(*order.changes, order.bases, values, std::span(out, request.bytes));
  for (const auto& [region, pattern, offset] : request.items) {
    encoder.add(request.patterns[pattern].copy, request.regions[region]->memory().data + offset);
    if (!encoder.fits()) return {};
  }
  return encoder.size();
}

/// Has the GPU give the `records` their values, so that only those leave it. Returns the digest.
std::uint64_t fill_on_gpu(const transport::RequestedCopies& request, Device device,
                          std::span<std::byte> records) {
  std::vector<transport::PublishedRegion::Use> holds;
  holds.reserve(request.regions.size());
  for (const auto& region : request.regions) holds.push_back(region->hold());
  std::vector<gpu::PlacedBytes> pieces;
  pieces.reserve(request.items.size());
  std::int64_t filled = 0;
  for (const auto& [region, pattern, offset] : request.items) {
    pieces.push_back(
        {request.regions[region]->memory().data + offset, request.patterns[pattern].copy});
    pieces.back().copy.destination_offset +=
        std::exchange(filled, filled + request.patterns[pattern].bytes);
  }
  return gpu::fill_delta(device, {pieces, filled, records, checkpoints_of(records, filled)});
}

}  // namespace

Device gpu_of_all(const transport::RequestedCopies& request) {
  if (!request.on_gpu) return {};
  const Device device = request.regions.front()->memory().device;
  const auto is_there = [&](const auto& region) { return region->memory().device == device; };
  return std::ranges::all_of(request.regions, is_there) ? device : Device{};
}

wire::SlotT fill_slot(const transport::RequestedCopies& request, const SlotOrder& order,
                      Region& slot) {
  bool tries_delta = order.packing == wire::Packing::Delta;
  if (const Device device = tries_delta ? gpu_of_all(request) : Device{}; device.is_gpu()) {
    if (const auto size = encode(request, order, nullptr, slot.data())) {
      const std::uint64_t digest = fill_on_gpu(request, device, std::span(slot.data(), *size));
      return {.bytes = *size, .is_delta = true, .digest = digest};
    }
    tries_delta = false;
  }
  // Even for a delta: its digest takes all values, and is fastest once they are in the cache.
  gather(request, slot);
  wire::SlotT filled{.bytes = request.bytes};
  if (order.packing == wire::Packing::Plain) return filled;
  filled.digest = layout::digest_on_host({.run_length = request.bytes}, slot.data());
  if (!tries_delta) return filled;
  thread_local std::vector<std::byte> delta(kSlotBytes);
  if (const auto size = encode(request, order, slot.data(), delta.data())) {
    std::copy_n(delta.begin(), *size, slot.data());
    filled.is_delta = true;
    filled.bytes = *size;
  }
  return filled;
}

}  // namespace shardwire::datapath
