#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "endpoint/region.hpp"

namespace shardwire::endpoint {

/// A place in a region. What `region` points to keeps the place from being reused.
struct Block {
  std::shared_ptr<Region> region;
  std::int64_t offset = 0;

  [[nodiscard]] std::byte* data() const { return region->data() + offset; }
};

/// Hands out parts of a few large regions, so that thousands of tensors cost few registrations.
class Arena : Immovable {
 public:
  Arena(std::shared_ptr<Transports> transports, Access access, std::int64_t smallest_slab,
        Device device = {});

  /// Aligned to a cache line. The contents are whatever was there.
  Block allocate(std::int64_t size);
  /// The region that holds all of these bytes, if it is one of this arena's.
  [[nodiscard]] std::shared_ptr<Region> find(const std::byte* data, std::int64_t size) const;
  [[nodiscard]] std::int64_t reserved_bytes() const;

 private:
  class Slab;

  std::shared_ptr<Transports> transports_;
  Access access_;
  std::int64_t smallest_slab_;
  Device device_;
  mutable std::mutex mutex_;
  std::map<const std::byte*, std::weak_ptr<Slab>> slabs_;  ///< Each lives while a block does.
  std::shared_ptr<Slab> spare_;  ///< Kept when empty, so that small blocks come and go cheaply.
};

}  // namespace shardwire::endpoint
