#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "datapath/memory/region.hpp"

namespace shardwire::datapath {

/// A place in a region. What `region` points to keeps the place from being reused.
struct Block {
  std::shared_ptr<Region> region;
  std::int64_t offset = 0;

  [[nodiscard]] std::byte* data() const { return region->data() + offset; }
};

/// Hands out memory from registered slabs. Only a whole slab can go back to the system, since no
/// hole can be punched in a memfd that is sealed against writes, nor in what a NIC has pinned. So a
/// large block gets a slab of its own, and small ones share theirs only with those of a like size.
class Arena : Immovable {
 public:
  Arena(std::shared_ptr<Transports> transports, Access access, std::int64_t smallest_slab,
        Device device = {});

  /// Aligned to a cache line. The contents are whatever was there.
  Block allocate(std::int64_t size);
  /// The region that holds all of these bytes, if it is one of this arena's.
  [[nodiscard]] std::shared_ptr<Region> find(const std::byte* data, std::int64_t size) const;
  [[nodiscard]] std::int64_t reserved_bytes() const;
  /// Frees the slab that it keeps when empty. That may wait for its importers.
  void release_idle();

 private:
  class Slab;

  std::shared_ptr<Slab> add_slab(std::int64_t size);

  std::shared_ptr<Transports> transports_;
  Access access_;
  std::int64_t smallest_slab_;
  Device device_;
  mutable std::mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<Slab>> slabs_;   ///< Each lives while a block does.
  std::map<int, std::vector<std::weak_ptr<Slab>>> shared_;  ///< By size class, oldest first.
  std::shared_ptr<Slab> spare_;  ///< Kept when empty, so that small blocks come and go cheaply.
};

}  // namespace shardwire::datapath
