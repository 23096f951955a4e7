#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "datapath/memory/region.hpp"

namespace shardwire::datapath {

/// One region for each GPU allocation, however many tensors and calls use it. The key holds the
/// driver's buffer ids, so memory that reuses an address never gets the old registration.
class GpuRegions : Immovable {
 public:
  explicit GpuRegions(std::shared_ptr<Transports> transports)
      : transports_(std::move(transports)) {}

  std::shared_ptr<Region> of(const gpu::Allocation& allocation, Access access);

 private:
  std::shared_ptr<Transports> transports_;
  std::mutex mutex_;
  /// Weak, because a registration would keep freed memory from being used again.
  std::map<std::pair<gpu::Allocation, Access>, std::weak_ptr<Region>> regions_;
  std::size_t sweep_at_ = 0;
};

}  // namespace shardwire::datapath
