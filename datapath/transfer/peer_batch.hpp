#pragma once

#include <map>
#include <memory>
#include <vector>

#include "datapath/cost_model.hpp"
#include "datapath/peers/data_path.hpp"

namespace shardwire::datapath {

struct ReadItem {
  RegionId source = 0;
  /// With none, the bytes are only summed into a digest (see `layout::digest_on_host`).
  std::shared_ptr<Region> destination;
  StridedCopy copy;  ///< Simplified, and not empty.
};

/// Write runs each item backwards, from its `destination` to the peer's `source`. That takes the
/// direct method and a link whose model is `writable`.
enum class Flow : std::uint8_t { Read, Write };

/// Reads from one peer, prepared once and run any number of times, by one Transfer at a time.
class PeerBatch : Immovable {
 public:
  /// An item together with the way it is read.
  struct Bound {
    std::size_t item = 0;
    Link* link = nullptr;
    const transport::RemoteMemory* source = nullptr;
    const transport::Registration* destination = nullptr;
    Route route;
    const transport::LinkModel* model = nullptr;
    Device device;  ///< Of the destination.
  };

  PeerBatch(DataPath& data_path, PeerAddress owner, std::vector<ReadItem> items, Method method,
            Flow flow = Flow::Read);

  /// Picks each item's transport and route, unless that is done and every link is still healthy.
  void bind(const Deadline& deadline);
  /// Until the next `bind`, holds nothing of the owner's: a mapping would keep its memory allocated
  /// after it has gone.
  void rest();
  /// Makes `bind` do without `transport` for a while.
  void avoid(transport::Transport& transport, const Error& reason);

  [[nodiscard]] const PeerAddress& owner() const { return owner_; }
  [[nodiscard]] Flow flow() const { return flow_; }
  [[nodiscard]] const std::vector<ReadItem>& items() const { return items_; }
  [[nodiscard]] std::int64_t useful_bytes() const { return useful_bytes_; }
  /// After a run, for each item with no destination.
  std::vector<std::uint64_t>& digests() { return digests_; }

  // After `bind`:
  [[nodiscard]] const std::shared_ptr<Peer>& peer() const { return peer_; }
  /// Whether it has ever used a link that goes on working after the owner has closed or remapped a
  /// region. A NIC keeps the old pages, and nothing stops process_vm_readv.
  [[nodiscard]] bool outlives_regions() const { return outlives_regions_; }
  /// Whether all of it is direct copies between the memories of this host.
  [[nodiscard]] bool is_in_memory() const { return in_memory_; }
  /// Items that can share a job are next to each other.
  [[nodiscard]] const std::vector<Bound>& bound() const { return bound_; }

 private:
  bool resume();
  std::optional<Error> known_refusal(transport::Transport& transport, bool last);
  std::optional<Error> bind_over(transport::Transport& transport, std::vector<std::size_t>& unbound,
                                 const Deadline& deadline);
  void bind_item(std::size_t index, Link& link, transport::RemoteMemory& source,
                 const Deadline& deadline);

  DataPath* data_path_;
  PeerAddress owner_;
  std::vector<ReadItem> items_;
  Method method_;
  Flow flow_;
  std::int64_t useful_bytes_ = 0;
  std::vector<std::uint64_t> digests_;

  std::map<transport::Transport*, Peer::Refusal> avoided_;
  bool stale_ = false;
  bool in_memory_ = false;
  bool outlives_regions_ = false;
  Clock::time_point rebind_at_;  ///< When a transport that was passed over gets another try.
  std::shared_ptr<Peer> peer_;
  std::vector<std::weak_ptr<Link>> links_;
  std::vector<std::weak_ptr<transport::RemoteMemory>> memories_;
  std::vector<std::shared_ptr<Link>> held_links_;
  std::vector<std::shared_ptr<transport::RemoteMemory>> held_memories_;
  std::vector<Bound> bound_;
};

/// Whether the two can be read in one job.
bool same_way(const PeerBatch::Bound& left, const PeerBatch::Bound& right);

}  // namespace shardwire::datapath
