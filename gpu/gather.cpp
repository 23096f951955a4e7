#include "gpu/gather.hpp"

#include <algorithm>
#include <optional>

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
  std::shared_ptr<Mapping> pages = Mapping::anonymous(kBounceBytes);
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

void with_bounce_buffer(Device device, const std::function<void(std::byte*, std::byte*)>& use) {
  const auto buffer = borrow<BounceBuffer>(device);
  use(buffer->pages->data(), buffer->on(device));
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
