#include "gpu/launch.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <mutex>
#include <string_view>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "gpu/copy.hpp"
#include "gpu/driver.hpp"
#include "gpu/kernels/copy.hpp"
#include "gpu/kernels/quantize.hpp"
#include "gpu/memory.hpp"
#include "gpu/pool.hpp"

extern "C" const char shardwire_kernel_image;

namespace shardwire::gpu {
namespace {

constexpr std::size_t kSmallestTableBytes = 64 * kKiB;

using Kernels = std::map<std::string_view, CUfunction>;

const Kernels& load_kernels(Device device) {
  static std::mutex mutex;
  static auto* const loaded = new std::map<Device, Kernels>;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded->find(device); found != loaded->end()) return found->second;
  CUmodule module = nullptr;
  check(driver().load_module(&module, &shardwire_kernel_image),
        fmt::format("load the copy kernel, which needs an Ampere or later GPU and a driver for "
                    "CUDA {}",
                    CUDA_VERSION / 1000));
  Kernels kernels;
  for (const char* name : {kKernelName, kQuantizeKernelName}) {
    check(driver().module_function(&kernels[name], module, name),
          fmt::format("find the kernel {}", name));
  }
  return (*loaded)[device] = std::move(kernels);
}

}  // namespace

std::byte* TableRoom::reserve(Device device, std::size_t size) {
  if (size > capacity_) {
    const std::size_t capacity = std::bit_ceil(std::max(size, kSmallestTableBytes));
    blocks_.push_back(allocate(device, static_cast<std::int64_t>(capacity)));
    capacity_ = capacity;
  }
  return blocks_.back().get();
}

void prepare_kernel(Device device) {
  const ContextScope scope(device);
  load_kernels(device);
}

void release_idle_tables() {
  Pool<TableRoom>::get().clear();
}

void queue_copy(void* destination, const void* source, std::size_t size, void* stream) {
  check(driver().copy(address_of(destination), address_of(source), size,
                      static_cast<CUstream>(stream)),
        "copy GPU memory");
}

void queue_kernel(Device device, const char* name, Launch launch, void* stream) {
  std::array<void*, 2> parameters = {static_cast<void*>(&launch.table), &launch.jobs};
  check(driver().launch(load_kernels(device).at(name), launch.blocks, 1, 1, kBlockThreads, 1, 1, 0,
                        static_cast<CUstream>(stream), parameters.data(), nullptr),
        name == std::string_view(kKernelName) ? "launch the copy kernel" : "launch the FP8 kernel");
}

}  // namespace shardwire::gpu
