#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "datapath/peers/data_path.hpp"
#include "datapath/transfer/routing.hpp"

namespace shardwire::datapath {

/// Reads from one peer, prepared once and run any number of times, by one Transfer at a time.
class PeerBatch : Immovable {
 public:
  PeerBatch(DataPath& data_path, PeerAddress owner, ReadList list, RoutingRules rules);
  /// Of these, the contiguous ones stay one-sided however small they are.
  PeerBatch(DataPath& data_path, PeerAddress owner, std::vector<ReadItem> items, Method method,
            Flow flow = Flow::Read);
  ~PeerBatch();

  /// Picks each item's transport and route, unless that is done and every link is still healthy.
  void bind(const Deadline& deadline);
  /// Whether `bind` is likely to wait for the owner.
  [[nodiscard]] bool needs_owner();
  /// Until the next `bind`, holds nothing of the owner's: a mapping would keep its memory allocated
  /// after it has gone.
  void rest();
  /// Makes `bind` do without `transport` for a while.
  void avoid(transport::Transport& transport, const Error& reason);
  /// The same for slots in GPU memory.
  void avoid_gpu_slots(const Error& reason);
  /// After `Outcome::needs_staging`: stages one more end for a while, or else avoids `transport`.
  void stage_more(transport::Transport& transport, const Error& reason);

  [[nodiscard]] const PeerAddress& owner() const { return owner_; }
  [[nodiscard]] Flow flow() const { return rules_.flow; }
  /// `bind` reorders its items.
  [[nodiscard]] const ReadList& list() const { return list_; }
  [[nodiscard]] std::int64_t useful_bytes() const { return useful_bytes_; }
  /// After a run, by the number of each destination that has no region.
  std::map<std::uint32_t, std::uint64_t>& digests() { return digests_; }

  // After `bind`:
  [[nodiscard]] const std::shared_ptr<Peer>& peer() const { return peer_; }
  /// Whether it has ever used a link that goes on working after the owner has closed or remapped a
  /// region. A NIC keeps the old pages, and nothing stops process_vm_readv.
  [[nodiscard]] bool outlives_regions() const { return outlives_regions_; }
  /// Whether all of it is direct copies between the memories of this host.
  [[nodiscard]] bool is_in_memory() const { return in_memory_; }
  [[nodiscard]] const std::vector<Way>& ways() const { return ways_; }
  /// For an item that is not read through the owner's staging.
  [[nodiscard]] const transport::RemoteMemory& source(const Way& way, RegionId region) const;

  /// The steps whose copy lists the owner keeps under `id`. They hold until it is bound anew.
  struct KeptLists {
    std::uint64_t id = 0;
    std::set<std::uint32_t> steps;
    bool asked = false;
  };
  KeptLists& kept_lists() { return kept_lists_; }

  /// What the destinations of a delta should hold. Where they do not, the step is read whole.
  struct Base {
    std::uint64_t changes = 0;  ///< As in `wire::CopyList`.
    std::uint32_t bases = 0;    ///< With 0, they should hold the owner's very version.
    std::uint64_t version = 0;  ///< Any number that names the owner's version alone.
  };
  /// Before each run of a delta. What it writes is marked in `marked`, if that is given.
  void expect(const Base& base, const Changes* marked);
  /// After the run, if the owner's memory is known not to have changed during it. The next run for
  /// the same version can then check the destinations without the owner.
  void keep_step_digests() { keeps_step_digests_ = true; }
  [[nodiscard]] const Base& base() const { return base_; }
  [[nodiscard]] const Changes* marked() const { return marked_; }
  /// The owner's, by the number of the step.
  std::map<std::uint32_t, std::uint64_t>& step_digests() { return step_digests_; }

 private:
  struct Source {
    const Link* link;
    RegionId region;
    std::weak_ptr<transport::RemoteMemory> memory;

    [[nodiscard]] std::pair<const Link*, RegionId> key() const { return {link, region}; }
  };

  bool resume();
  void forget_lists();
  std::optional<Error> known_refusal(transport::Transport& transport, bool last);
  Routed bind_over(transport::Transport& transport, std::span<ReadList::Item> items,
                   bool defers_staging, const Deadline& deadline);
  Routed bind_without_ipc(transport::Transport& local, std::span<ReadList::Item> items,
                          const Deadline& deadline);
  void hold_sources(const Link& link, std::span<const RegionId> regions,
                    std::span<const Import> imports);

  DataPath* data_path_;
  PeerAddress owner_;
  ReadList list_;
  RoutingRules rules_;
  std::int64_t useful_bytes_ = 0;
  std::map<std::uint32_t, std::uint64_t> digests_;

  std::map<transport::Transport*, Peer::Refusal> avoided_;
  std::optional<Peer::Refusal> no_gpu_slots_;
  Clock::time_point staged_until_;  ///< For `rules_.staged_ends`.
  bool is_bound_ = false;
  bool in_memory_ = false;
  bool outlives_regions_ = false;
  Clock::time_point rebind_at_;  ///< When a transport that was passed over gets another try.
  std::shared_ptr<Peer> peer_;
  std::vector<std::weak_ptr<Link>> links_;
  std::vector<Source> sources_;  ///< In order.
  std::vector<std::shared_ptr<Link>> held_links_;
  std::vector<std::shared_ptr<transport::RemoteMemory>> held_sources_;
  std::vector<Way> ways_;
  KeptLists kept_lists_;
  Base base_;
  const Changes* marked_ = nullptr;
  std::map<std::uint32_t, std::uint64_t> step_digests_;
  bool keeps_step_digests_ = false;
};

}  // namespace shardwire::datapath
