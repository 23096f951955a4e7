#pragma once

#include "datapath/delta/changes.hpp"
#include "datapath/memory/region.hpp"
#include "net/rpc/message.hpp"
#include "transport/copy_list.hpp"

namespace shardwire::datapath {

/// What a reader wants in a slot.
struct SlotOrder {
  wire::Packing packing = wire::Packing::Plain;
  /// For a delta: what these have marked since their first `bases` bases.
  std::shared_ptr<const Changes> changes;
  std::size_t bases = 0;
};

/// The GPU that all of the runs lie on, or else the host.
Device gpu_of_all(const transport::RequestedCopies& request);

/// Puts the requested runs into `slot`, back to back or as a delta. Returns what the reader is told
/// of the contents.
wire::SlotT fill_slot(const transport::RequestedCopies& request, const SlotOrder& order,
                      Region& slot);

}  // namespace shardwire::datapath
