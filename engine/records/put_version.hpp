#pragma once

#include <optional>
#include <vector>

#include "engine/records/located.hpp"

namespace shardwire::engine {

/// The version that a put gets, given the key's `existing` puts as of the directory's `revision`.
/// Refuses a put that no reader would ever see, or whose type differs from its version's.
PutVersion choose_put_version(const std::string& key, const TensorType& type, bool whole,
                              std::optional<std::uint64_t> asked,
                              const std::vector<ManifestPtr>& existing, std::uint64_t revision);

/// Those of a key's puts that are older than its newest complete version.
std::vector<ManifestPtr> superseded_puts(const std::string& key, std::vector<ManifestPtr> puts);

}  // namespace shardwire::engine
