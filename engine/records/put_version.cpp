#include "engine/records/put_version.hpp"

#include "core/fail.hpp"

namespace shardwire::engine {

PutVersion choose_put_version(const std::string& key, const TensorType& type, bool whole,
                              std::optional<std::uint64_t> asked,
                              const std::vector<ManifestPtr>& existing, std::uint64_t revision) {
  const Located newest = locate_put(key, existing);
  if (whole && !asked) return {.number = newest.version, .serial = revision};

  const PutVersion version{.number = asked.value_or(0)};
  if (!asked && !existing.empty() && existing.front()->version != version) {
    invalid("'{}' was put before, so a shard of it needs a version above {}", key,
            existing.front()->version.number);
  }
  if (!newest.problem && version < newest.locations().front().manifest->version) {
    invalid("cannot put version {} of '{}': versions must rise, and {} is complete", version.number,
            key, newest.version);
  }
  for (const ManifestPtr& put : existing) {
    const TensorType& held = put->form(0).type;
    if (put->version == version && held != type) {
      invalid("cannot put a shard of '{}' as {}: version {} is {} at {}", key, to_string(type),
              version.number, to_string(held), put->owner.address);
    }
  }
  return version;
}

std::vector<ManifestPtr> superseded_puts(const std::string& key, std::vector<ManifestPtr> puts) {
  if (puts.empty() || puts.front()->version == puts.back()->version) return {};
  const Located newest = locate_put(key, puts);
  if (newest.problem) return {};
  const PutVersion version = newest.locations().front().manifest->version;
  std::erase_if(puts, [&](const ManifestPtr& put) { return put->version >= version; });
  return puts;
}

}  // namespace shardwire::engine
