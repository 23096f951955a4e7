#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/records/manifest.hpp"
#include "registry/directory.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

using ManifestPtr = std::shared_ptr<const Manifest>;

/// A volume's id, and the member of a share there; None for its puts.
using SourceId = std::pair<VolumeId, MemberId>;

/// Of replicas, the first in this order is read, and then the nearest. A relay spares the trainers,
/// a source that is leased cannot move on, a suspect has failed lately, and a dropped one was
/// silent in this very read.
enum class SourcePriority : std::uint8_t { Relay, Leased, Listed, Suspect, Dropped };

/// One shard, and the source that holds it.
struct ShardLocation {
  ManifestPtr manifest;
  const Entry* entry = nullptr;
  MemberId member{};  ///< None for a put.
  SourcePriority priority = SourcePriority::Listed;
  std::int64_t rank = 0;

  [[nodiscard]] SourceId source() const { return {manifest->owner.id, member}; }
};

/// The shards of one version of one key.
struct Located {
  std::vector<ShardLocation> locations;
  std::uint64_t version = 0;
  /// Why it cannot be read: unknown, not covered, or its shards disagree.
  std::optional<Error> problem;

  [[nodiscard]] const Entry& first() const { return *locations.front().entry; }
  /// Throws the problem, if there is one.
  void require() const;
};

/// Proves that `locations` agree on a type and cover the key.
Located locate(const std::string& key, std::vector<ShardLocation> locations, std::uint64_t version);

/// The manifests of a key's put records, newest version first.
std::vector<ManifestPtr> read_puts(std::span<const registry::Record> records);
/// Takes the shards of the newest version off the front of those. There must be one.
std::vector<ShardLocation> take_newest(std::span<const ManifestPtr>& puts);

/// The newest complete version among them, or failing that the newest.
Located locate_put(const std::string& key, const std::vector<ManifestPtr>& puts);

KeyInfo describe(const std::string& key, const Located& located);

}  // namespace shardwire::engine
