#include "gpu/devices.hpp"

#include "core/text.hpp"
#include "gpu/driver.hpp"

namespace shardwire::gpu {
namespace {

DeviceFacts inspect(Device device) {
  const CUdevice handle = handle_of(device);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    return driver().device_attribute(&value, which, handle) == CUDA_SUCCESS ? value : 0;
  };
  std::array<char, 256> name{};
  std::array<char, 32> bus_id{};
  CUuuid uuid{};
  check(driver().device_name(name.data(), name.size(), handle), "name a GPU");
  check(driver().device_bus_id(bus_id.data(), bus_id.size(), handle), "locate a GPU");
  check(driver().device_uuid(&uuid, handle), "identify a GPU");
  const bool ordered = attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
                       CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
  const bool can_flush = (attribute(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) &
                          CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0;
  return {.device = device,
          .name = name.data(),
          .uuid = std::bit_cast<Uuid>(uuid),
          .bus_id = lowercase(bus_id.data()),
          .exports_dmabuf = attribute(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0,
          .needs_flush = !ordered && can_flush};
}

std::vector<DeviceFacts> inspect_all() {
  int count = 0;
  check(driver().device_count(&count), "count the GPUs");
  std::vector<DeviceFacts> all;
  all.reserve(count);
  for (int index = 0; index < count; ++index) all.push_back(inspect(Device::cuda(index)));
  return all;
}

}  // namespace

const std::vector<DeviceFacts>& devices() {
  static const auto* const all = new std::vector(inspect_all());
  return *all;
}

const DeviceFacts& facts_of(Device device) {
  handle_of(device);
  return devices()[device.cuda_index];
}

void flush_remote_writes(Device device) {
  if (!facts_of(device).needs_flush) return;
  const ContextScope scope(device);
  check(driver().flush_remote_writes(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                     CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
        "flush a NIC's writes to the GPU");
}

}  // namespace shardwire::gpu
