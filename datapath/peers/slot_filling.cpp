#include "datapath/peers/slot_filling.hpp"

#include <algorithm>
#include <map>
#include <optional>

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
        on_gpus[source.device].push_back({from, slot.pinned_on(source.device) + filled, copy});
      } else {
        layout::copy_on_host(copy, from, slot.data() + filled);
      }
      filled += bytes;
    }
    if (source.device.is_gpu()) gpu_holds.try_emplace(&region, std::move(hold));
  }
  for (const auto& [device, copies] : on_gpus) gpu::run_copies(device, copies);
}

/// Calls `visit` with each copy, its source and its offset in the slot.
template <class Visit>
void for_each_copy(const transport::RequestedCopies& request, const Visit& visit) {
  std::int64_t filled = 0;
  for (auto item = request.items.begin(); item != request.items.end();) {
    const std::uint32_t number = item->region;
    const auto hold = request.regions[number]->hold();
    for (; item != request.items.end() && item->region == number; ++item) {
      prefetch_ahead(request, item - request.items.begin());
      const auto& [copy, bytes] = request.patterns[item->pattern];
      visit(copy, request.regions[number]->memory().data + item->offset, filled);
      filled += bytes;
    }
  }
}

std::uint64_t digest_at_source(const transport::RequestedCopies& request) {
  std::uint64_t digest = 0;
  for_each_copy(request, [&](const StridedCopy& copy, const std::byte* source, std::int64_t at) {
    digest += layout::digest_on_host(copy, source, at);
  });
  return digest;
}

/// Returns the delta's size, unless that is no less than the runs'.
std::optional<std::int64_t> encode(const transport::RequestedCopies& request,
                                   const SlotOrder& order, std::byte* out,
                                   const std::byte* gathered) {
  DeltaEncoder encoder(*order.changes, order.bases, {out, out + request.bytes});
  for_each_copy(request, [&](const StridedCopy& copy, const std::byte* source, std::int64_t at) {
    if (encoder.fits()) encoder.add(copy, source, at, gathered);
  });
  return encoder.fits() ? std::optional(encoder.size()) : std::nullopt;
}

}  // namespace

wire::SlotT fill_slot(const transport::RequestedCopies& request, const SlotOrder& order,
                      Region& slot) {
  const bool wants_delta = order.packing == wire::Packing::Delta;
  // The host can look at a GPU's values only once they are in the slot.
  const bool gathers_first = !wants_delta || request.on_gpu;
  if (gathers_first) gather(request, slot);
  wire::SlotT filled{.bytes = request.bytes};
  if (order.packing == wire::Packing::Plain) return filled;
  filled.digest = gathers_first ? layout::digest_on_host({.run_length = request.bytes}, slot.data())
                                : digest_at_source(request);
  if (!wants_delta) return filled;

  std::optional<std::int64_t> size = 0;
  if (order.bases > 0 && gathers_first) {
    std::vector<std::byte> delta(request.bytes);
    size = encode(request, order, delta.data(), slot.data());
    std::copy_n(delta.begin(), size.value_or(0), slot.data());
  } else if (order.bases > 0) {
    size = encode(request, order, slot.data(), nullptr);
    if (!size) gather(request, slot);
  }
  filled.is_delta = size.has_value();
  filled.bytes = size.value_or(request.bytes);
  return filled;
}

}  // namespace shardwire::datapath
