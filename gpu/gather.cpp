#include "gpu/gather.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/fail.hpp"
#include "core/mapping.hpp"
#include "gpu/copy.hpp"
#include "gpu/memory.hpp"
#include "gpu/pool.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::gpu {
namespace {

struct BounceBuffer {
  std::shared_ptr<Mapping> pages = Mapping::anonymous(4 * kMiB);
  std::optional<PinnedPages> pinned;

  std::byte* on(Device device) {
    if (!pinned) pinned.emplace(device, pages->data(), pages->size());
    return pinned->on(device);
  }
};

}  // namespace

void visit_on_host(const StridedCopy& copy, const std::byte* source, const HostVisitor& visit) {
  if (layout::total_bytes(copy) == 0) return;
  const Device device = device_of(source + copy.source_offset);
  if (!device.is_gpu()) {
    visit(copy, source);
    return;
  }
  const auto buffer = borrow<BounceBuffer>(device);
  const Mapping& pages = *buffer->pages;
  for (layout::RunCursor cursor(copy); !cursor.done();) {
    const StridedCopy part = cursor.take(pages.size());
    const Copy out{source, buffer->on(device), layout::packed(part, layout::Side::Destination, 0)};
    run_copies(device, {&out, 1});
    visit(layout::packed(part, layout::Side::Source, 0), pages.data());
  }
}

void gather_on_host(Device device, std::span<const Copy> copies,
                    const std::function<void(std::size_t, ByteSpan)>& visit) {
  const auto buffer = borrow<BounceBuffer>(device);
  for (std::size_t next = 0; next < copies.size();) {
    const std::size_t first = next;
    std::vector<Copy> packed;
    for (std::int64_t end = 0; next < copies.size(); ++next) {
      const std::int64_t offset = std::exchange(end, end + layout::total_bytes(copies[next].copy));
      if (end > buffer->pages->size()) break;
      packed.push_back({copies[next].source, buffer->on(device),
                        layout::packed(copies[next].copy, layout::Side::Destination, offset)});
    }
    if (packed.empty()) invalid("a copy is too large to be gathered");
    run_copies(device, packed);
    for (std::size_t i = 0; i < packed.size(); ++i) {
      const StridedCopy& copy = packed[i].copy;
      visit(first + i,
            {reinterpret_cast<const std::uint8_t*>(buffer->pages->data()) + copy.destination_offset,
             static_cast<std::size_t>(layout::total_bytes(copy))});
    }
  }
}

std::optional<std::size_t> run_checked_copies(Device device, std::span<Copy> copies) {
  if (std::ranges::all_of(copies, [](const Copy& copy) { return copy.from == copy.to; })) {
    run_copies(device, copies);
    return {};
  }
  const auto buffer = borrow<BounceBuffer>(device);
  const auto room = static_cast<std::size_t>(buffer->pages->size());
  for (std::size_t first = 0; first < copies.size(); first += room) {
    const std::span batch = copies.subspan(first, std::min(room, copies.size() - first));
    const std::span flags(buffer->pages->data(), batch.size());
    std::ranges::fill(flags, std::byte{0});
    for (std::byte* flag = buffer->on(device); Copy & copy : batch) copy.overflowed = flag++;
    run_copies(device, batch);
    const auto set = std::ranges::find(flags, std::byte{1});
    if (set != flags.end()) return first + (set - flags.begin());
  }
  return {};
}

bool equal_anywhere(const StridedCopy& copy, const std::byte* source,
                    const std::byte* destination) {
  bool equal = true;
  visit_on_host(copy, source, [&](const StridedCopy& outer, const std::byte* left) {
    visit_on_host(layout::reversed(outer), destination,
                  [&](const StridedCopy& inner, const std::byte* right) {
                    equal = equal && layout::equal_on_host(inner, right, left);
                  });
  });
  return equal;
}

}  // namespace shardwire::gpu
