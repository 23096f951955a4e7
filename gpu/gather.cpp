#include "gpu/gather.hpp"

#include <optional>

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
  if (!buffer->pinned) buffer->pinned.emplace(device, pages.data(), pages.size());
  for (layout::RunCursor cursor(copy); !cursor.done();) {
    const StridedCopy part = cursor.take(pages.size());
    const Copy out{source, buffer->pinned->on(device),
                   layout::packed(part, layout::Side::Destination, 0)};
    run_copies(device, {&out, 1});
    visit(layout::packed(part, layout::Side::Source, 0), pages.data());
  }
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
