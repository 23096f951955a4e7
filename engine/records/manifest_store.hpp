#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "engine/records/manifest.hpp"
#include "registry/shared_value.hpp"

// The manifests of shares in the registry, where their long lists are shared values.
namespace shardwire::engine {

/// The value for a manifest's record, which is valid for as long as this lives.
struct StoredManifest {
  StoredManifest(const std::shared_ptr<registry::Directory>& directory, const Manifest& manifest);

  Bytes value;
  std::vector<std::unique_ptr<registry::SharedValue>> lists;
};

/// Decodes such values. Manifests with equal lists get the same ones. Any thread may call it.
class ManifestReader : Immovable {
 public:
  explicit ManifestReader(registry::Directory& directory) : directory_(&directory) {}

  /// One for each of `values`: none if its lists are not in the registry, as when it has just left.
  std::vector<ManifestPtr> read(std::span<const ByteSpan> values, const Deadline& deadline);

 private:
  /// By digest, or by their bytes if they came in the manifest.
  template <class List>
  using Known = std::map<std::pair<std::string, Bytes>, std::weak_ptr<const List>>;

  registry::Directory* directory_;
  std::mutex mutex_;
  Known<KeyList> key_lists_;
  Known<FormList> form_lists_;
};

}  // namespace shardwire::engine
