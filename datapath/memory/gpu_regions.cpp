#include "datapath/memory/gpu_regions.hpp"

namespace shardwire::datapath {

std::shared_ptr<Region> GpuRegions::of(const gpu::Allocation& allocation, Access access) {
  const std::lock_guard lock(mutex_);
  if (regions_.size() >= sweep_at_) {
    std::erase_if(regions_, [](const auto& entry) { return entry.second.expired(); });
    sweep_at_ = 2 * (regions_.size() + 1);
  }
  std::weak_ptr<Region>& known = regions_[{allocation, access}];
  if (auto region = known.lock()) return region;
  const transport::Memory memory{
      .data = allocation.data, .size = allocation.size, .device = allocation.device};
  auto region = std::make_shared<Region>(transports_, memory, access, nullptr);
  known = region;
  return region;
}

}  // namespace shardwire::datapath
