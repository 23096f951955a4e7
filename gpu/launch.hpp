#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "shardwire/device.hpp"

// What the kernels have in common: each works through a table of jobs in the GPU's memory.
namespace shardwire::gpu {

/// Room on a GPU for such a table. It grows by doubling, and keeps its old blocks, since freeing
/// one waits for all work on the GPU.
class TableRoom {
 public:
  std::byte* reserve(Device device, std::size_t size);

 private:
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::size_t capacity_ = 0;
};

struct Launch {
  std::byte* table = nullptr;
  std::uint32_t jobs = 0;
  std::uint32_t blocks = 0;
};

// For a stream from `run_on_own_stream`.
void queue_copy(void* destination, const void* source, std::size_t size, void* stream);
void queue_kernel(Device device, const char* name, Launch launch, void* stream);

}  // namespace shardwire::gpu
