#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "shardwire/device.hpp"

namespace shardwire {

/// Smaller allocations share a page, and drivers may refuse to export them.
inline constexpr std::int64_t kGpuPageBytes = std::int64_t{2} << 20;

}  // namespace shardwire

namespace shardwire::gpu {

/// Names a GPU across processes, which may each number them differently.
using Uuid = std::array<std::uint8_t, 16>;

struct DeviceFacts {
  Device device;
  std::string name;
  Uuid uuid{};
  std::string bus_id;  ///< As in "0000:3b:00.0".
  bool exports_dmabuf = false;
  bool needs_flush =
      false;  ///< Its kernels may miss what a NIC has written, unless that is flushed.
};

/// The GPUs that this process sees, by index. Throws Unsupported, with the remedy, if it has none.
const std::vector<DeviceFacts>& devices();

const DeviceFacts& facts_of(Device device);

/// Makes what a NIC has finished writing visible to work that is launched from now on.
void flush_remote_writes(Device device);

}  // namespace shardwire::gpu
