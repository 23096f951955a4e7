#pragma once

#include <span>

#include "engine/records/manifest.hpp"
#include "layout/overlap.hpp"
#include "net/rpc/reactor.hpp"

namespace shardwire::engine {

/// A part that is fit to publish.
struct CheckedPart {
  Form form;  ///< As it would be served in place.
  layout::Footprint view;
  std::int64_t offset = 0;

  /// Makes the form describe a copy without gaps, of type `dtype`. Returns that copy's size.
  std::int64_t store_as(DType dtype);
};

/// Refuses a part whose tensor does not fit its slice, naming its key.
CheckedPart check_part(const Part& part, ValueKind kind = ValueKind::Tensor);

/// A copy to make: from `view`, of type `from`, to `destination` as `form` describes it.
/// Both lie on one device.
struct Snapshot {
  const layout::Footprint* view;
  DType from;
  const Form* form;
  std::byte* destination;
  std::string_view key{};  ///< Of one that is cast.
};

/// Makes the copies, on the reactor's threads as well as this one. Returns one whose cast has
/// turned a finite value into infinity, if there is any.
[[nodiscard]] const Snapshot* copy_and_cast(std::span<const Snapshot> snapshots,
                                            net::Reactor& reactor);
/// The same, but it refuses to publish that one.
void take_snapshots(std::span<const Snapshot> snapshots, net::Reactor& reactor);

}  // namespace shardwire::engine
