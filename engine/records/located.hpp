#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/records/manifest.hpp"
#include "layout/planning/shard_index.hpp"
#include "registry/directory.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// A volume's id, and the member of a share there; None for its puts.
using SourceId = std::pair<VolumeId, MemberId>;

/// Of replicas, the first in this order is read, and then the nearest. A relay spares the trainers,
/// a source that is leased cannot move on, a suspect has failed lately, and a dropped one was
/// silent in this very read.
enum class SourcePriority : std::uint8_t { Relay, Leased, Listed, Suspect, Dropped };

/// One shard, and the source that holds it.
struct ShardLocation {
  ManifestPtr manifest;
  const Form* form = nullptr;
  MemberId member{};  ///< None for a put.
  std::int64_t rank = 0;
  // Its entry comes `ordinal` after the one in this column of a key's `Located::first_entries`.
  std::uint32_t column = 0;
  std::uint32_t ordinal = 0;

  [[nodiscard]] SourceId source() const { return {manifest->owner.id, member}; }
  [[nodiscard]] const layout::Selection& selection() const { return form->shard.selection; }
};

/// How a tensor is spread over sources. All the keys of a run that are spread alike have the same
/// one, so what follows from it is worked out once for them.
struct Sharding : Immovable {
  explicit Sharding(std::vector<ShardLocation> all);

  std::vector<ShardLocation> locations;
  const ShardLocation* odd_one = nullptr;  ///< One whose type is not that of the first.
  // If there is none:
  std::vector<Slice> gaps;
  layout::ShardIndex index;
  std::int64_t copies = 1;  ///< How often the tensor is held, rounded up.
};

/// The shards of one version of one key.
struct Located {
  std::shared_ptr<const Sharding> sharding;  ///< None if there are no shards.
  std::vector<std::uint32_t> first_entries;
  SourcePriority priority = SourcePriority::Listed;
  std::uint64_t version = 0;
  /// Why it cannot be read: unknown, not covered, or its shards disagree.
  std::optional<Error> problem;

  [[nodiscard]] std::span<const ShardLocation> locations() const;
  [[nodiscard]] const Form& first() const { return *locations().front().form; }
  [[nodiscard]] Entry entry(const ShardLocation& location) const {
    return {location.manifest.get(), first_entries[location.column] + location.ordinal};
  }
  /// Throws the problem, if there is one.
  void require() const;
};

/// Adds the version, and the problem unless the shards agree on a type and cover the key.
Located check_located(const std::string& key, Located located, std::uint64_t version);
/// The same for shards that were put.
Located locate(const std::string& key, std::vector<ShardLocation> locations, std::uint64_t version);

/// The manifests of a key's put records, newest version first.
std::vector<ManifestPtr> read_puts(std::span<const registry::Record> records);
/// Takes the shards of the newest version off the front of those. There must be one.
std::vector<ShardLocation> take_newest(std::span<const ManifestPtr>& puts);

/// The newest complete version among them, or failing that the newest.
Located locate_put(const std::string& key, const std::vector<ManifestPtr>& puts);

KeyInfo describe(const std::string& key, const Located& located);

}  // namespace shardwire::engine
