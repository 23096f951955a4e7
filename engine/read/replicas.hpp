#pragma once

#include <cstdint>
#include <map>
#include <memory>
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
  /// Whole shards with one selection, or a box that two different shards have in common.
  struct Overlap {
    const std::vector<std::size_t>* owners = nullptr;
    std::vector<const ShardLocation*> shards;  ///< One for each of those.
    std::optional<layout::Selection> box;
  };
  /// The overlaps of keys that follow each other at all their owners. One sum from each owner
  /// stands for them all. One with a box has one key.
  struct Stretch {
    const Overlap* overlap = nullptr;   ///< Of the first key.
    std::vector<std::uint32_t> firsts;  ///< That key's entry at each owner.
    std::uint32_t keys = 1;

    [[nodiscard]] Entry entry(std::size_t position) const {
      return {overlap->shards[position]->manifest.get(), firsts[position]};
    }
  };

  void find_overlaps(const Sharding& sharding, std::vector<Overlap>& overlaps);
  Overlap overlap_of(std::vector<const ShardLocation*> shards,
                     std::optional<layout::Selection> box);
  /// Returns false if the key's shards do not follow the stretch.
  static bool extend(Stretch& stretch, const Overlap& overlap, const Located& key);

  std::vector<Owner> owners_;
  std::map<SourceId, std::size_t> owner_numbers_;
  std::set<std::vector<std::size_t>> owner_sets_;
  std::map<std::shared_ptr<const Sharding>, std::vector<Overlap>> overlaps_;
  std::vector<Stretch> stretches_;
  std::int64_t digest_cost_ = 0;
};

}  // namespace shardwire::engine
