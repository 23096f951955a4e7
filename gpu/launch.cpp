#include "gpu/launch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <utility>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "gpu/copy.hpp"
#include "gpu/driver.hpp"
#include "gpu/memory.hpp"
#include "gpu/pool.hpp"
#include "gpu/streams.hpp"

extern "C" const char shardwire_kernel_image;

namespace shardwire::gpu {
namespace {

constexpr std::size_t kSmallestTableBytes = 64 * kKiB;
constexpr std::int64_t kTableAlignment = 256;

using Kernels = std::array<CUfunction, kKernelNames.size()>;

const Kernels& load_kernels(Device device) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<Device, Kernels>;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded->find(device); found != loaded->end()) return found->second;
  CUmodule module = nullptr;
  check(driver().load_module(&module, &shardwire_kernel_image),
        fmt::format("load the kernels, which need an Ampere or later GPU and a driver for CUDA {}",
                    CUDA_VERSION / 1000));
  Kernels kernels{};
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    check(driver().module_function(&kernels.at(i), module, kKernelNames.at(i)),
          fmt::format("find the kernel {}", kKernelNames.at(i)));
  }
  return (*loaded)[device] = kernels;
}

}  // namespace

/// It grows by doubling, and keeps its old blocks, since freeing one waits for all work on the GPU.
class TableRoom {
 public:
  std::byte* take(Device device, std::size_t size) {
    size = round_up(static_cast<std::int64_t>(size), kTableAlignment);
    if (blocks_.empty() || size > capacity_ - used_) {
      const std::size_t capacity =
          std::bit_ceil(std::max({size, 2 * capacity_, kSmallestTableBytes}));
      blocks_.push_back(allocate(device, static_cast<std::int64_t>(capacity)));
      capacity_ = capacity;
      used_ = 0;
    }
    return blocks_.back().get() + std::exchange(used_, used_ + size);
  }
  void reuse() { used_ = 0; }

 private:
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::size_t capacity_ = 0;  ///< Of the last block.
  std::size_t used_ = 0;
};

void prepare_kernel(Device device) {
  const ContextScope scope(device);
  load_kernels(device);
}

void release_idle_tables() {
  Pool<TableRoom>::get().clear();
}

void Queue::run(Device device, const std::function<void(Queue&)>& fill) {
  Queue queue(device);
  run_on_own_stream(device, [&](void* stream) {
    queue.stream_ = stream;
    fill(queue);
  });
}

std::byte* Queue::reserve(std::size_t size) {
  if (!room_) {
    room_ = borrow<TableRoom>(device_);
    room_->reuse();
  }
  return room_->take(device_, size);
}

void Queue::copy(void* destination, const void* source, std::size_t size) {
  if (size == 0) return;
  check(driver().copy(address_of(destination), address_of(source), size,
                      static_cast<CUstream>(stream_)),
        "copy GPU memory");
}

void Queue::launch(Kernel kernel, std::vector<Move> moves) {
  if (moves.empty()) return;
  const std::uint32_t blocks = moves.back().first_block + count_blocks(moves.back());
  launch(kernel, std::move(moves), blocks);
}

void Queue::launch_table(Kernel kernel, std::byte* table, std::uint32_t jobs,
                         std::uint32_t blocks) {
  const auto number = static_cast<std::size_t>(kernel);
  std::array<void*, 2> parameters = {static_cast<void*>(&table), &jobs};
  const CUresult result =
      driver().launch(load_kernels(device_).at(number), blocks, 1, 1, kBlockThreads, 1, 1, 0,
                      static_cast<CUstream>(stream_), parameters.data(), nullptr);
  if (result != CUDA_SUCCESS) {
    check(result, fmt::format("launch the kernel {}", kKernelNames.at(number)));
  }
}

}  // namespace shardwire::gpu
