#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/records/known_puts.hpp"
#include "layout/overlap.hpp"

namespace shardwire::engine {

/// A shard that was put on this volume.
struct HeldShard {
  PublicationId id{};
  std::string key;
  PutVersion version;
  layout::Selection selection;
  std::uint64_t put_at = 0;
  layout::Footprint view;  ///< Of the memory that is served.
  bool in_place = false;
};

struct SelectionOrder {
  bool operator()(const layout::Selection* left, const layout::Selection* right) const;
};

/// Finds a volume's shards by key, slice and memory, and keeps their tallies (known_puts.hpp). It
/// does no locking.
class HeldShards {
 public:
  /// `shard` must stay where it is until it is removed.
  void add(const HeldShard& shard);
  void remove(const HeldShard& shard);
  /// Adds the writes and erases of the tallies that have changed since the last call.
  void take_tallies(registry::Transaction& transaction);

  [[nodiscard]] bool has_listed(const std::string& key, const PutVersion& version) const;
  [[nodiscard]] std::vector<PublicationId> with_slice(const std::string& key,
                                                      const PutVersion& version,
                                                      const layout::Selection& selection) const;
  [[nodiscard]] std::vector<PublicationId> put_before(const std::string& key,
                                                      std::uint64_t revision) const;
  /// Adds the shards of other versions that lie in place and share a byte with `view`. Each is
  /// found once only.
  void take_overwritten(const std::string& key, const PutVersion& version,
                        const layout::Footprint& view, std::vector<PublicationId>& found);
  /// What earlier puts have learnt of the key. None unless it has a shard here.
  Shortfalls* shortfalls(const std::string& key);

 private:
  /// Views that repeat with one period, by their start within it. So column blocks of one matrix,
  /// whose address ranges all overlap, are told apart. Period 0 is for views without gaps.
  struct Bands {
    std::set<std::pair<std::int64_t, const HeldShard*>> by_start;
    std::int64_t longest = 0;
  };
  struct Version {
    std::multimap<const layout::Selection*, const HeldShard*, SelectionOrder> shards;
    std::map<std::int64_t, Bands> in_place;  ///< By period.
    std::string tally_key;
    record::TallyT tally;
  };
  struct Key {
    std::map<PutVersion, Version> versions;
    Shortfalls shortfalls;
  };

  [[nodiscard]] const Version* find(const std::string& key, const PutVersion& version) const;

  std::unordered_map<std::string, Key> keys_;
  std::map<std::string, record::TallyT> changed_tallies_;  ///< By record key.
};

}  // namespace shardwire::engine
