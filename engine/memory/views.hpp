#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "datapath/peers/data_path.hpp"
#include "layout/copies.hpp"
#include "layout/overlap.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// Refuses a view that is sparse or malformed, or that reaches past the address space.
layout::Footprint footprint_of(const TensorView& view);
std::vector<layout::Footprint> footprints_of(std::span<const Part> parts);

/// Touches no memory. It stands in for a view that is to be passed over.
inline layout::Footprint no_view() {
  return {.shape = {0}, .strides = {0}};
}

/// For each view, the first one that is the same, which may be itself. Empty views are all apart.
std::vector<std::size_t> find_aliases(std::span<const layout::Footprint> views);

/// Where a view's first element lies in a registered region. An empty view has no region.
struct Registered {
  std::shared_ptr<datapath::Region> region;
  std::int64_t offset = 0;
};

/// The stretches of memory that the views span, in order, and joined where they touch.
std::vector<layout::Extent> extents_of(std::span<const layout::Footprint> views);

/// The host for an empty view.
Device device_of(const layout::Footprint& view);

/// The GPUs whose streams may be using the parts, or the destinations that the requests bring.
std::set<Device> gpus_of(std::span<const Part> parts);
std::set<Device> gpus_of(std::span<const Request> requests);

/// Remembers which parts lie on a GPU. An engine that sleeps unmaps its memory and keeps the
/// addresses, which the driver then no longer knows, and which would pass for the host's.
class GpuParts {
 public:
  /// A part that was on a GPU at this address still counts as being there. With no parts, that is
  /// remembered for the next call.
  void bind(std::span<const Part> parts);
  /// Refuses memory that has gone.
  void check_mapped() const;

 private:
  std::map<const void*, std::string> keys_;
  std::vector<const void*> probes_;  ///< One part in each allocation.
};

/// Registers the memory of `views` as few regions: views that overlap share one, and so do
/// watched ones that touch, and destinations that only the rest of a page parts. On a GPU, a region
/// is a whole allocation. Volume memory is registered already. The caller keeps it all alive. One
/// that will use the regions again, after the user has had the memory back, gives a new `watch`.
std::vector<Registered> register_views(datapath::DataPath& data_path,
                                       std::span<const layout::Footprint> views,
                                       datapath::Access access,
                                       const std::shared_ptr<datapath::RemapWatch>& watch = {});

/// Tells a tensor's framework of a write, so that a backward pass which needs the old values fails,
/// as it does after any other change in place.
void count_write(const Tracking& tracking);

/// Whether the two name the same slice of the same key in the same form, wherever they lie.
bool same_form(const Part& left, const Part& right);

}  // namespace shardwire::engine
