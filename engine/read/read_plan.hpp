#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "datapath/transfer/peer_batch.hpp"
#include "engine/memory/destinations.hpp"
#include "engine/read/read_context.hpp"

namespace shardwire::engine {

/// One of the destinations' targets, or a part of it.
struct Need {
  std::size_t target = 0;
  std::optional<layout::Selection> part;
};

/// All there is to fill of the targets [first, last).
std::vector<Need> needs_between(const Destinations& destinations, std::size_t first,
                                std::size_t last);

/// The part of a target that comes from one shard.
struct Piece {
  std::size_t target = 0;
  Entry entry;
  std::shared_ptr<const layout::Selection> part;
};

/// Needs that differ only in their keys: they want the same slice of tensors that are sharded
/// alike, into destinations with the same strides. So the same copies serve them all.
struct NeedGroup {
  std::vector<Located> located;  ///< Of the first.
  std::optional<layout::Selection> part;
  std::vector<std::uint32_t> targets;
  /// For each target, the `first_entries` of all its `Located`, one after another.
  std::vector<std::uint32_t> first_entries;
  std::size_t columns = 0;
};

/// One rank of a share, or the puts of one volume.
class PlanSource {
 public:
  datapath::PeerAddress owner;
  MemberId member{};  ///< None for puts.
  std::vector<ManifestPtr> manifests;
  std::size_t first_entry = SIZE_MAX;  ///< No earlier entry of its manifest is read.
  std::size_t entries_needed = 0;      ///< Nor is a later one.
  bool copies_only = true;             ///< All that is read from it outlasts a retract.

  [[nodiscard]] SourceId id() const { return {owner.id, member}; }
  /// What is read from it.
  [[nodiscard]] std::vector<Piece> pieces() const;

 private:
  friend class ReadPlan;
  /// What the targets [first, end) of a group read from one shard of each.
  struct Series {
    const NeedGroup* group = nullptr;
    std::size_t first = 0;
    std::size_t end = 0;
    const ShardLocation* location = nullptr;
    std::size_t column = 0;
    std::vector<StridedCopy> copies;  ///< Their offsets count from the shard and from the target.
    std::vector<layout::Interval> boxes;
    std::size_t box_count = 0;

    [[nodiscard]] std::uint32_t entry(std::size_t target) const {
      return group->first_entries[(target * group->columns) + column] + location->ordinal;
    }
  };
  std::vector<Series> series_;
  /// By buffer, and by whether it is a delta.
  std::map<std::pair<std::uint32_t, bool>, std::unique_ptr<datapath::PeerBatch>> batches_;
};

/// The copies that meet some needs, grouped by the lease that each is read under. Making one moves
/// no byte and contacts no peer. Its size grows with the keys plus the sources, not their product.
class ReadPlan : Immovable {
 public:
  /// `Sum` only adds the bytes up, and writes to no destination.
  enum class Purpose : std::uint8_t { Fill, Sum };
  /// Where the needs can be met.
  struct Supply {
    std::function<std::vector<Located>(std::size_t target)> locate;
    /// If given, it changes a source's priority, or leaves the source out.
    std::function<std::optional<SourcePriority>(SourceId, SourcePriority)> prioritise;
  };

  /// Throws Incomplete if the supply leaves a gap in what is needed.
  ReadPlan(ReadContext& context, std::shared_ptr<const Destinations> destinations, Purpose purpose,
           std::span<const Need> needs, const Supply& supply, const Deadline& deadline);
  /// Fills all the destinations, and knows their ties.
  ReadPlan(ReadContext& context, const std::shared_ptr<const Destinations>& destinations,
           std::span<const Located> located, const Deadline& deadline);

  [[nodiscard]] const std::vector<PlanSource>& sources() const { return sources_; }
  [[nodiscard]] const std::shared_ptr<const Destinations>& destinations() const {
    return destinations_;
  }
  [[nodiscard]] Purpose purpose() const { return purpose_; }
  /// Whether a destination has been freed, or other volumes are to be avoided, since it was made.
  [[nodiscard]] bool is_stale() const;
  /// For a plan that reads from relays, each of which is a new member in each pull.
  void renew_members(const std::vector<Member>& members);

  /// The reads from one source, given the buffer that its lease names. Its places must be known.
  datapath::PeerBatch& batch(std::size_t source, std::uint32_t buffer, bool delta = false);

  /// Pairs of targets that are one view, though their keys are not one tensor at the source.
  [[nodiscard]] const auto& ties() const { return ties_; }
  /// The plan that sums both ends of each, if there are any.
  [[nodiscard]] ReadPlan* tie_sums() const { return tie_sums_.get(); }

 private:
  struct Candidate {
    const ShardLocation* location = nullptr;
    std::size_t column = 0;
  };

  void group_needs(std::span<const Need> needs, const Supply& supply, const Deadline& deadline);
  void plan_group(const NeedGroup& group, const Supply& supply, const Deadline& deadline);
  [[nodiscard]] int distance_to(const ShardLocation& location, SourcePriority priority) const;
  void add_series(PlanSource::Series series);
  PlanSource& source_of(const ManifestPtr& manifest, MemberId member);
  void list_manifests_once();

  ReadContext& context_;
  std::shared_ptr<const Destinations> destinations_;
  std::shared_ptr<const std::vector<datapath::Destination>> starts_;
  Purpose purpose_;
  datapath::SourceHealth::Ranks suspects_;
  layout::Planner planner_;
  std::deque<NeedGroup> groups_;
  std::map<VolumeId, std::size_t> owner_numbers_;
  std::map<SourceId, std::size_t> source_numbers_;
  std::vector<PlanSource> sources_;
  std::vector<std::pair<std::size_t, std::size_t>> ties_;
  std::unique_ptr<ReadPlan> tie_sums_;
};

}  // namespace shardwire::engine
