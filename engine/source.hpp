#pragma once

#include <span>
#include <vector>

#include "engine/manifest.hpp"
#include "layout/overlap.hpp"
#include "net/reactor.hpp"

namespace shardwire::engine {

/// A part that is fit to publish.
struct Source {
  /// As it would be served in place, but for its place and offset.
  Entry entry;
  layout::Footprint view;

  /// Makes the entry describe a copy without gaps, of type `dtype`. Returns that copy's size.
  std::int64_t store_as(DType dtype);
};

/// Refuses a part whose tensor does not fit its slice, naming its key.
Source check_source(const Part& part, ValueKind kind = ValueKind::Tensor);

/// A copy to make: from `view`, of type `from`, to `destination` in the form that `entry` gives.
/// Both lie on one device.
struct Snapshot {
  const layout::Footprint* view;
  DType from;
  const Entry* entry;
  std::byte* destination;
};

/// Makes the copies, on the reactor's threads as well as this one.
void take_snapshots(std::span<const Snapshot> snapshots, net::Reactor& reactor);

}  // namespace shardwire::engine
