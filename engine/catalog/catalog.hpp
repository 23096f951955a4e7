#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/hold.hpp"
#include "engine/records/manifest_store.hpp"
#include "engine/records/share_view.hpp"

namespace shardwire::engine {

using ShareViewPtr = std::shared_ptr<const ShareView>;

/// What the directory held for some keys at one moment.
struct Lookup {
  std::unordered_map<std::string, std::vector<ManifestPtr>> puts;
  std::map<std::string, ShareViewPtr> shares;  ///< Only names that are shared.
  std::vector<ShareViewPtr> views;             ///< Of all the names that were looked up.
  // To wait for a change:
  std::vector<registry::Range> reads;
  registry::Result seen;

  /// The share that `key` lies under, if any.
  [[nodiscard]] ShareViewPtr share_of(const std::string& key) const;
  [[nodiscard]] Located locate(const std::string& key,
                               RunLayout::EmptyShards empty = RunLayout::EmptyShards::Any) const;
};

/// A client's questions to the directory, each one request. It keeps the shares it has seen, so
/// that their manifests cross the wire once.
class Catalog {
 public:
  explicit Catalog(registry::Directory& directory)
      : directory_(&directory), manifests_(directory) {}

  Lookup find(std::span<const std::string> keys, const Deadline& deadline);
  ShareViewPtr find_share(const std::string& name, const Deadline& deadline);
  ManifestReader& manifests() { return manifests_; }
  /// Until the result is let go, this share is not forgotten.
  Hold keep(const std::string& name);

 private:
  Lookup read(const std::vector<std::string>& keys, const std::vector<std::string>& share_names,
              const Deadline& deadline);

  registry::Directory* directory_;
  ManifestReader manifests_;
  std::mutex mutex_;
  std::uint64_t epoch_ = 0;
  std::map<std::string, ShareViewPtr> known_shares_;
  std::multiset<std::string> kept_;
};

}  // namespace shardwire::engine
