#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/mapping.hpp"
#include "layout/changes.hpp"

namespace shardwire::datapath {

/// Which bit of a bitmap stands for which element of some memory, on the host or a GPU.
class ChangeMap {
 public:
  struct Extent {
    const std::byte* data = nullptr;
    std::int64_t size = 0;
    std::int64_t unit = 1;  ///< As in `layout::Marks`.
    std::int64_t first_word = 0;
  };

  /// The extents lie apart, and get their words in this order. So the same sizes at other
  /// addresses can share a bitmap.
  explicit ChangeMap(std::vector<Extent> extents);

  /// The extent that holds all of these bytes, if any.
  [[nodiscard]] const Extent* find(const std::byte* data, std::int64_t size) const;
  [[nodiscard]] std::int64_t words() const { return words_; }

 private:
  std::vector<Extent> extents_;  ///< By address.
  std::int64_t words_ = 0;
};

/// Where one version of some memory differs from each of the last few.
///
/// No result depends on it: a reader checks what it has patched against the owner's digest. So an
/// element that is marked for nothing costs a few bytes, and one that is missed costs a whole read.
class Changes : Immovable {
 public:
  /// How many versions a reader may be behind.
  static constexpr std::size_t kMostBases = 4;

  /// For a first version.
  explicit Changes(std::shared_ptr<const ChangeMap> map);
  /// For the version after `base`, whose own changes are `earlier`. Nothing is marked yet.
  Changes(std::shared_ptr<const ChangeMap> map, std::uint64_t base, const Changes& earlier);

  [[nodiscard]] std::uint64_t id() const { return id_; }
  [[nodiscard]] const ChangeMap& map() const { return *map_; }
  /// The newest first.
  [[nodiscard]] const std::vector<std::uint64_t>& bases() const { return bases_; }
  /// For each of those, what changed between it and the version after it.
  [[nodiscard]] std::uint64_t* bitmap(std::size_t base) const;
  /// Those since the newest base, which there must be.
  [[nodiscard]] layout::Marks marks_of(const ChangeMap::Extent& extent) const;

 private:
  std::uint64_t id_;
  std::shared_ptr<const ChangeMap> map_;
  std::vector<std::uint64_t> bases_;
  /// Pages that nothing is marked in take no memory.
  std::vector<std::shared_ptr<Mapping>> bitmaps_;
};

/// The changes that readers may name, for as long as those live. Any thread may call it.
class ChangeTable {
 public:
  void offer(const std::shared_ptr<const Changes>& changes);
  [[nodiscard]] std::shared_ptr<const Changes> find(std::uint64_t id) const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<const Changes>> offered_;
};

}  // namespace shardwire::datapath
