#include "gpu/copy.hpp"

#include <array>
#include <memory>
#include <vector>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "gpu/driver.hpp"
#include "gpu/memory.hpp"
#include "gpu/moves.hpp"
#include "gpu/pool.hpp"
#include "gpu/streams.hpp"

extern "C" const char shardwire_kernel_image;

namespace shardwire::gpu {
namespace {

constexpr std::size_t kSmallestTableBytes = 64 * kKiB;

CUfunction load_kernel(Device device) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<Device, CUfunction>;
  const std::lock_guard lock(mutex);
  CUfunction& function = (*loaded)[device];
  if (function != nullptr) return function;
  CUmodule module = nullptr;
  check(driver().load_module(&module, &shardwire_kernel_image),
        fmt::format("load the copy kernel, which needs an Ampere or later GPU and a driver for "
                    "CUDA {}",
                    CUDA_VERSION / 1000));
  check(driver().module_function(&function, module, kKernelName), "find the copy kernel");
  return function;
}

/// Room on a GPU for the kernel's table. It grows by doubling, and keeps its old blocks, since
/// freeing one waits for all work on the GPU.
class MoveTable {
 public:
  std::byte* reserve(Device device, std::size_t size) {
    if (size > capacity_) {
      const std::size_t capacity = std::bit_ceil(std::max(size, kSmallestTableBytes));
      blocks_.push_back(allocate(device, static_cast<std::int64_t>(capacity)));
      capacity_ = capacity;
    }
    return blocks_.back().get();
  }

 private:
  std::vector<std::shared_ptr<std::byte>> blocks_;
  std::size_t capacity_ = 0;
};

void queue_copy(void* destination, const void* source, std::size_t size, void* stream) {
  check(driver().copy(address_of(destination), address_of(source), size,
                      static_cast<CUstream>(stream)),
        "copy GPU memory");
}

}  // namespace

void prepare_kernel(Device device) {
  const ContextScope scope(device);
  load_kernel(device);
}

void run_copies(Device device, std::span<const Copy> copies) {
  const std::vector<Move> moves = plan_moves(copies);
  if (moves.empty()) return;
  const std::size_t size = moves.size() * sizeof(Move);
  const auto room = borrow<MoveTable>(device);
  std::byte* table = room->reserve(device, size);
  run_on_own_stream(device, [&](void* stream) {
    queue_copy(table, moves.data(), size, stream);
    auto count = static_cast<std::uint32_t>(moves.size());
    std::array<void*, 2> parameters = {static_cast<void*>(&table), &count};
    const std::uint32_t blocks = moves.back().first_block + count_blocks(moves.back());
    check(driver().launch(load_kernel(device), blocks, 1, 1, kBlockThreads, 1, 1, 0,
                          static_cast<CUstream>(stream), parameters.data(), nullptr),
          "launch the copy kernel");
  });
}

void copy_bytes(Device device, void* destination, const void* source, std::int64_t size) {
  if (size == 0) return;
  run_on_own_stream(device, [&](void* stream) { queue_copy(destination, source, size, stream); });
}

}  // namespace shardwire::gpu
