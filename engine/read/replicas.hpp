#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"
#include "engine/records/located.hpp"

namespace shardwire::engine {

struct ReadContext;

/// The places where shards of some keys overlap. A read takes each from whichever owner suits it,
/// which is right only if they all hold the same bytes.
class Replicas : Immovable {
 public:
  /// Keys that are snapshots are left out: they may differ by design.
  explicit Replicas(std::span<const Located> located);

  /// Throws VerifyFailed, naming a key and two owners, if their fingerprints differ, or with
  /// `exact`, or where those are cheap, their digests. An owner that does not answer, or no longer
  /// knows the version, is left out.
  void compare(ReadContext& context, std::uint64_t version, bool exact,
               const Deadline& deadline) const;

 private:
  class Comparison;

  struct Owner {
    datapath::PeerAddress address;
    MemberId member{};
    std::int64_t rank = 0;
  };
  struct Shard {
    const Manifest* manifest = nullptr;
    const Entry* entry = nullptr;
  };
  /// Whole shards with one selection, or a box that two different shards have in common.
  struct Overlap {
    std::vector<Shard> shards;  ///< One for each owner of its group.
    std::optional<layout::Selection> box;
  };
  /// Overlaps by the owners that have them. One sum from each owner stands for a whole group.
  using Groups = std::map<std::vector<std::size_t>, std::vector<Overlap>>;

  void add_key(const std::vector<ShardLocation>& locations);
  void add(std::span<const ShardLocation* const> locations, std::optional<layout::Selection> box);

  std::vector<Owner> owners_;
  std::map<SourceId, std::size_t> owner_numbers_;
  std::set<ManifestPtr> manifests_;
  Groups groups_;
  /// The same, with whole shards that follow each other at all owners joined into stretches.
  struct Stretch {
    const std::vector<std::size_t>* owners;
    std::span<const Overlap> overlaps;
  };
  std::vector<Stretch> stretches_;
  std::int64_t digest_cost_ = 0;
};

}  // namespace shardwire::engine
