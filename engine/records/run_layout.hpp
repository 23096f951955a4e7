#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/records/located.hpp"
#include "engine/records_generated.h"

namespace shardwire::engine {

struct Member {
  std::shared_ptr<const record::MemberT> state;
  ManifestPtr manifest;
};

/// Which members of a run hold each key. Its time and memory grow with the distinct lists of keys
/// and the distinct shardings, and not with ranks times keys. Any thread may call it.
class RunLayout : Immovable {
 public:
  explicit RunLayout(std::vector<Member> members = {}) : members_(std::move(members)) {}

  /// Whether these are its members, with the same manifests.
  [[nodiscard]] bool is_of(const std::vector<Member>& members) const;
  [[nodiscard]] bool has(std::string_view key) const;
  /// In order.
  [[nodiscard]] std::vector<std::string> keys() const;
  /// One manifest for each distinct pair of lists.
  [[nodiscard]] std::vector<const Manifest*> distinct_manifests() const;

  /// Under FSDP1 nearly all shards are empty, and only a listing needs those.
  enum class EmptyShards : std::uint8_t { Any, All };
  /// Says nothing yet of its version or its problem.
  [[nodiscard]] Located find(std::string_view key, EmptyShards empty) const;

 private:
  /// Members with the same lists.
  struct Family {
    const Manifest* first = nullptr;
    std::vector<std::size_t> members;
    std::vector<bool> holds_nothing;  ///< By form: it is empty and of one type at all of them.
  };
  /// The entries of one key in one list of keys.
  struct Occurrence {
    const std::vector<std::size_t>* families = nullptr;
    std::uint32_t first = 0;
    std::uint32_t count = 0;
  };
  struct Index {
    std::vector<Family> families;
    std::map<const KeyList*, std::vector<std::size_t>> families_by_keys;
    std::unordered_map<std::string_view, std::vector<Occurrence>> occurrences;
  };
  /// One shard at each member of a family.
  struct Holding {
    std::size_t family = 0;
    std::uint32_t column = 0;
    std::uint32_t ordinal = 0;
    std::uint32_t form = 0;

    auto operator<=>(const Holding&) const = default;
  };

  /// Made on first use, since most look-ups ask only for versions.
  [[nodiscard]] const Index& index() const;
  void add_to_family(std::size_t member, Family& family) const;
  [[nodiscard]] std::shared_ptr<const Sharding> sharding_of(
      const std::vector<Holding>& holdings) const;

  std::vector<Member> members_;
  mutable std::once_flag indexed_;
  mutable Index index_;
  mutable std::mutex mutex_;
  mutable std::map<std::vector<Holding>, std::shared_ptr<const Sharding>> shardings_;
};

}  // namespace shardwire::engine
