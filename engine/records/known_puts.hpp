// What a put reads of the other puts of its key, without reading each of them.
//
// A volume's first shard of a version is *listed*: every put reads its manifest. The further ones
// are summed up in one tally. That tells when a version may be complete, and only then does a put
// read all manifests. A tally that says too much costs such a read, and misleads no one.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/records/located.hpp"
#include "engine/records_generated.h"
#include "registry/directory.hpp"

namespace shardwire::engine {

/// By record key, the elements that each listed shard and each tally of a version stands for.
using Contributions = std::map<std::string, std::uint64_t>;

/// A version lacked `missing` elements at `seen`. It is incomplete until that many more have come.
struct Shortfall {
  std::uint64_t missing = 0;
  Contributions seen;
};
using Shortfalls = std::map<PutVersion, Shortfall>;

class KnownPuts {
 public:
  enum class Scope : std::uint8_t {
    Listed,     ///< The listed manifests, and the tallies.
    All,        ///< All manifests, and the tallies.
    Manifests,  ///< All manifests alone, for a whole tensor: it takes the place of them all.
  };

  KnownPuts(std::string key, Scope scope) : key_(std::move(key)), scope_(scope) {}

  void ask(std::vector<registry::Range>& reads) const;
  /// Takes the answers to that off the front of `ranges`.
  void take(std::span<const registry::RangeResult>& ranges);

  /// Those in its scope, newest version first.
  [[nodiscard]] const std::vector<ManifestPtr>& manifests() const { return manifests_; }
  /// Whether those are all that the key has.
  [[nodiscard]] bool has_all() const { return scope_ != Scope::Listed || tallies_.empty(); }
  /// Of the key. Unless it `has_all`, this may be too high.
  [[nodiscard]] std::size_t shard_count() const;
  [[nodiscard]] PutVersion oldest_version() const;
  /// Whether it takes the other manifests to tell if a version above `version` is complete.
  [[nodiscard]] bool needs_all(const PutVersion& version, const Shortfalls& known) const;
  /// Of the versions above `version`. It must have all manifests.
  [[nodiscard]] Shortfalls shortfalls(const PutVersion& version) const;
  /// The record keys of the tallies of versions below `version`.
  [[nodiscard]] std::vector<std::string> tallies_below(const PutVersion& version) const;

 private:
  struct Progress {
    const TensorType* type = nullptr;  ///< None if no shard of the version is listed.
    Contributions contributions;
  };
  [[nodiscard]] std::map<PutVersion, Progress> progress() const;

  std::string key_;
  Scope scope_;
  std::vector<ManifestPtr> manifests_;
  std::map<std::string, record::TallyT> tallies_;  ///< By record key.
};

}  // namespace shardwire::engine
