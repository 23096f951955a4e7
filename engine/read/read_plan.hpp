#pragma once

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
  const Manifest* manifest = nullptr;
  const Entry* entry = nullptr;
  layout::Selection part;
};

/// One rank of a share, or the puts of one volume.
class PlanSource {
 public:
  datapath::PeerAddress owner;
  MemberId member{};  ///< None for puts.
  std::vector<ManifestPtr> manifests;
  std::size_t first_entry = SIZE_MAX;  ///< No earlier entry of its manifest is read.
  std::size_t entries_needed = 0;      ///< Nor is a later one.

  [[nodiscard]] SourceId id() const { return {owner.id, member}; }
  /// What is read from it.
  [[nodiscard]] std::vector<Piece> pieces() const;
  /// The target of an item of its batch.
  [[nodiscard]] std::size_t target_of(std::size_t item) const { return items_[item].target; }

 private:
  friend class ReadPlan;
  struct Item {
    const Manifest* manifest;
    std::uint32_t place;
    StridedCopy copy;
    std::size_t target;
  };
  struct Chosen {
    std::size_t target;
    const Manifest* manifest;
    const Entry* entry;
    std::size_t first_interval;
  };
  std::vector<Item> items_;
  std::vector<Chosen> boxes_;
  std::vector<layout::Interval> box_intervals_;
  std::map<std::uint32_t, std::unique_ptr<datapath::PeerBatch>> batches_;  ///< By buffer.
};

/// The copies that meet some needs, grouped by the lease that each is read under. Making one moves
/// no byte and contacts no peer.
class ReadPlan : Immovable {
 public:
  /// `Sum` only adds the bytes up, and writes to no destination.
  enum class Purpose : std::uint8_t { Fill, Sum };
  using FindLocations = std::function<std::vector<ShardLocation>(std::size_t target)>;

  /// Throws Incomplete if the locations leave a gap in what is needed.
  ReadPlan(ReadContext& context, std::shared_ptr<const Destinations> destinations, Purpose purpose,
           std::span<const Need> needs, const FindLocations& locations);
  /// Fills all the destinations, and knows their ties.
  ReadPlan(ReadContext& context, const std::shared_ptr<const Destinations>& destinations,
           std::span<const Located> located);

  [[nodiscard]] const std::vector<PlanSource>& sources() const { return sources_; }
  [[nodiscard]] const std::shared_ptr<const Destinations>& destinations() const {
    return destinations_;
  }
  [[nodiscard]] Purpose purpose() const { return purpose_; }
  /// Whether a destination has been freed, or other volumes are to be avoided, since it was made.
  [[nodiscard]] bool is_stale() const;

  /// The reads from one source, given the buffer that its lease names.
  datapath::PeerBatch& batch(std::size_t source, std::uint32_t buffer);

  /// Pairs of targets that are one view, though their keys are not one tensor at the source.
  [[nodiscard]] const auto& ties() const { return ties_; }
  /// The plan that sums both ends of each, if there are any.
  [[nodiscard]] ReadPlan* tie_sums() const { return tie_sums_.get(); }

 private:
  PlanSource& source_of(const ShardLocation& location);
  void add_copies(const Need& need, const std::vector<ShardLocation>& locations);
  void list_manifests_once();

  ReadContext& context_;
  std::shared_ptr<const Destinations> destinations_;
  Purpose purpose_;
  datapath::SourceHealth::Ranks suspects_;
  layout::Planner planner_;
  std::map<VolumeId, std::size_t> owner_numbers_;
  std::map<SourceId, std::size_t> source_numbers_;
  std::vector<PlanSource> sources_;
  std::vector<std::pair<std::size_t, std::size_t>> ties_;
  std::unique_ptr<ReadPlan> tie_sums_;
};

}  // namespace shardwire::engine
