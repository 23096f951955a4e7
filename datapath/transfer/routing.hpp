#pragma once

#include <optional>
#include <span>
#include <vector>

#include "datapath/cost_model.hpp"
#include "datapath/peers/peer.hpp"
#include "datapath/transfer/read_list.hpp"

// Decides how each item of a list is read over one link.
namespace shardwire::datapath {

/// Write runs each item backwards, from its `destination` to the peer's `source`. That takes the
/// direct method and a link whose model is `writable`.
enum class Flow : std::uint8_t { Read, Write };

/// The ends at which GPU memory is staged although a NIC reaches it, since that NIC has no path to
/// the other end.
enum class StagedEnds : std::uint8_t { None, Reader, Both };

/// What the caller has asked for.
struct RoutingRules {
  Method method = Method::Auto;
  Flow flow = Flow::Read;
  SmallCopies small = SmallCopies::Packed;
  bool is_repeated = true;  ///< So the owner is asked to keep the copy lists.
  bool require_gpu_direct = false;
  bool delta = false;  ///< All is packed, and `PeerBatch::expect` says what the destinations hold.
  bool gpu_slots = true;  ///< False for a while, once either end has failed to provide one.
  /// Refuses what the owner would stage between two GPUs, since another link may not have to.
  bool defers_staging = false;
  StagedEnds staged_ends = StagedEnds::None;
};

/// Where the slots of a way lie. The host stands for an end that needs none, too.
struct SlotDevices {
  Device owner;  ///< As the owner numbers its GPUs.
  Device reader;

  [[nodiscard]] bool any_gpu() const { return owner.is_gpu() || reader.is_gpu(); }
  bool operator==(const SlotDevices&) const = default;
};

/// How some items are read. Those with one way can share a job.
struct Way {
  Link* link = nullptr;
  transport::LinkModel model;
  Route route;
  Device device;  ///< Of the destinations.
  SlotDevices slots;
  std::span<ReadList::Item> items;

  /// What one step may put into its slots.
  [[nodiscard]] std::int64_t slot_bytes() const {
    const bool on_host =
        (route.owner_slot && !slots.owner.is_gpu()) || (route.staged && !slots.reader.is_gpu());
    return on_host ? kSlotBytes : kGpuSlotBytes;
  }
};

/// The regions that `items`, which are in order of their sources, should import. A model in the
/// caller's memory has a region for each tensor, and where each gives only a few rows it is cheaper
/// to leave them all to the owner, who packs them. That takes slots on the host, so it is not done
/// once `owner_has_gpu` is known.
std::vector<RegionId> regions_to_import(const ReadList& list, std::span<const ReadList::Item> items,
                                        const transport::Transport& transport,
                                        const RoutingRules& rules, bool owner_has_gpu);

struct Routed {
  std::vector<Way> ways;
  std::span<ReadList::Item> refused;
  std::optional<Error> refusal;  ///< Why, for one of those.
  bool deferred = false;         ///< Some are refused only by `defers_staging`.
};

/// Reorders `items` by way, with those that the link cannot read last. `imports` are of `regions`.
Routed route_items(const ReadList& list, std::span<ReadList::Item> items, Link& link,
                   std::span<const RegionId> regions, std::span<const Import> imports,
                   const RoutingRules& rules, const Deadline& deadline);

}  // namespace shardwire::datapath
