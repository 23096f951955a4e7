#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "endpoint/transports.hpp"

namespace shardwire::endpoint {

using transport::Access;
using transport::RegionId;

/// Local memory that is known to the transports. Once it is destroyed, none of them touches it.
class Region : Immovable {
 public:
  /// Published memory is registered with every transport now, a destination on first use.
  Region(std::shared_ptr<Transports> transports, const transport::Memory& memory, Access access,
         std::shared_ptr<void> keep_alive);
  ~Region();

  [[nodiscard]] RegionId id() const { return id_; }
  [[nodiscard]] std::byte* data() const { return memory_.data; }
  [[nodiscard]] std::int64_t size() const { return memory_.size; }

  const transport::Registration& registration(transport::Transport& transport);

 private:
  void publish();

  std::shared_ptr<void> keep_alive_;
  std::shared_ptr<Transports> transports_;
  RegionId id_;
  transport::Memory memory_;
  Access access_;
  std::mutex mutex_;
  std::vector<std::pair<transport::Transport*, std::unique_ptr<transport::Registration>>>
      registrations_;
};

/// A region of fresh pages: a memfd if published, else private memory.
std::shared_ptr<Region> allocate_region(const std::shared_ptr<Transports>& transports,
                                        std::int64_t size, Access access);

}  // namespace shardwire::endpoint
