#pragma once

#include <cstdint>
#include <memory>

#include "shardwire/device.hpp"

namespace shardwire::test {

bool built_with_gpu();

/// SHARDWIRE_TEST_GPU asks for the real driver, and makes a missing GPU a failure.
bool gpu_is_promised();

/// Loads and starts the driver: the real one if a GPU is promised, else the double. Call it before
/// the product first uses a GPU. Returns the library's handle.
void* load_driver();

struct ChunkOptions {
  Device device = Device::cuda();
  std::int64_t chunk_bytes = 2 << 20;
  bool shareable = true;
  bool for_nic = true;
};

/// Virtual memory of at least `size` bytes, made as PyTorch makes an expandable segment.
std::shared_ptr<void> allocate_chunks(std::int64_t size, const ChunkOptions& options = {});
/// Puts new pages behind such memory and keeps its addresses reserved, as waking vLLM does.
void remap_chunks(void* data, std::int64_t size, const ChunkOptions& options = {});

}  // namespace shardwire::test
