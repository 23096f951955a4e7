#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/quantize/encoding.hpp"
#include "engine/records/manifest.hpp"
#include "layout/changes.hpp"
#include "layout/overlap.hpp"
#include "net/rpc/reactor.hpp"

namespace shardwire::engine {

/// A copy to make: from `view`, of type `from`, to `destination` as `form` describes it.
struct Snapshot {
  const layout::Footprint* view;
  DType from;
  const Form* form;
  std::byte* destination;
  std::string_view key{};  ///< Of one that is cast.
  /// If it has words, the elements that differ from those at `before` are marked. All of these lie
  /// on one device, and the destination has no gaps.
  layout::Marks marks{};
  const std::byte* before = nullptr;
  /// Set if the view is on the host and the destination on this GPU. Otherwise both are on one
  /// device.
  Device upload_to{};
  const std::byte* pinned = nullptr;  ///< Where that GPU finds the view, if it is pinned.
};

/// Makes the copies, on the reactor's threads as well as this one. Returns one whose cast has
/// turned a finite value into infinity, if there is any.
[[nodiscard]] const Snapshot* copy_and_cast(std::span<const Snapshot> snapshots,
                                            net::Reactor& reactor);
/// The same, but it refuses to publish that one.
void take_snapshots(std::span<const Snapshot> snapshots, net::Reactor& reactor);

/// Which snapshots stand for the codes and the scales of a shard. One that is empty has none.
struct QuantizedSnapshot {
  std::optional<std::size_t> codes;
  std::optional<std::size_t> scales;
};

/// Refuses values that a GPU's kernel could not read.
std::vector<ShardMemory> memory_of(std::span<const QuantizedSnapshot> shards,
                                   std::span<const Snapshot> snapshots);

}  // namespace shardwire::engine
