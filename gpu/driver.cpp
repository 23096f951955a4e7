#include "gpu/driver.hpp"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <map>
#include <mutex>

#include "core/fail.hpp"

namespace shardwire::gpu {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";

/// Returns the name of a call that the library lacks, or null.
const char* bind_calls(void* library, Driver& calls) {
  const auto find =
      reinterpret_cast<PFN_cuGetProcAddress_v12000>(::dlsym(library, "cuGetProcAddress_v2"));
  if (find == nullptr) return "cuGetProcAddress_v2";
  const char* missing = nullptr;
  const auto bind = [&]<class Function>(Function& function, const char* name, int version) {
    void* found = nullptr;
    find(name, &found, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (found == nullptr) missing = name;
    function = reinterpret_cast<Function>(found);
  };
#define SHARDWIRE_CUDA_BIND(member, name, version) bind(calls.member, #name, version);
  SHARDWIRE_CUDA_CALLS(SHARDWIRE_CUDA_BIND)
#undef SHARDWIRE_CUDA_BIND
  return missing;
}

std::string explain(const Driver& calls, CUresult result) {
  const char* text = nullptr;
  calls.error_string(result, &text);
  return fmt::format("{} (CUDA error {})", text != nullptr ? text : "unknown",
                     static_cast<int>(result));
}

Driver start_driver() {
  void* library = ::dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorCode::Unsupported, "cannot load the NVIDIA driver ({}); install it to use a GPU",
         ::dlerror());
  }
  Driver calls{};
  if (const char* missing = bind_calls(library, calls)) {
    fail(ErrorCode::Unsupported, "the NVIDIA driver lacks {}; install one for CUDA 12 or later",
         missing);
  }
  if (const CUresult result = calls.init(0); result != CUDA_SUCCESS) {
    fail(ErrorCode::Unsupported, "cannot start the NVIDIA driver: {}", explain(calls, result));
  }
  return calls;
}

/// How many libraries this process has ever loaded.
unsigned long long count_loads() {
  unsigned long long loads = 0;
  ::dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* count) {
        *static_cast<unsigned long long*>(count) = info->dlpi_adds;
        return 1;
      },
      &loads);
  return loads;
}

}  // namespace

const Driver& driver() {
  static const Driver calls = start_driver();
  return calls;
}

const Driver* driver_in_use() {
  static std::atomic<const Driver*> found = nullptr;
  // Looking for a library searches the disk, so it is repeated only once another has been loaded.
  static std::atomic<unsigned long long> absent_at = 0;
  if (const Driver* calls = found) return calls;
  const auto loads = count_loads();
  if (loads == absent_at) return nullptr;
  if (void* library = ::dlopen(kLibrary, RTLD_NOW | RTLD_NOLOAD)) {
    static Driver calls{};
    static const bool complete = bind_calls(library, calls) == nullptr;
    if (complete) return found = &calls;
  }
  absent_at = loads;
  return nullptr;
}

void check(CUresult result, std::string_view action) {
  if (result == CUDA_SUCCESS) return;
  const ErrorCode code = result == CUDA_ERROR_OUT_OF_MEMORY   ? ErrorCode::LimitExceeded
                         : result == CUDA_ERROR_NOT_SUPPORTED ? ErrorCode::Unsupported
                                                              : ErrorCode::System;
  fail(code, "cannot {}: {}", action, explain(driver(), result));
}

CUdevice handle_of(Device device) {
  int count = 0;
  check(driver().device_count(&count), "count the GPUs");
  if (!device.is_gpu() || device.cuda_index >= count) {
    invalid("there is no GPU {}; this process sees {}", to_string(device), count);
  }
  CUdevice handle = 0;
  check(driver().device_get(&handle, device.cuda_index), "find a GPU");
  return handle;
}

CUcontext primary_context(Device device) {
  static std::mutex mutex;
  // Never destroyed: objects with static lifetime may use a GPU during exit.
  static auto* const contexts = new std::map<Device, CUcontext>;
  const std::lock_guard lock(mutex);
  if (const auto known = contexts->find(device); known != contexts->end()) return known->second;
  CUcontext context = nullptr;
  check(driver().retain_context(&context, handle_of(device)), "use " + to_string(device));
  return (*contexts)[device] = context;
}

ContextScope::ContextScope(Device device) {
  check(calls_.push_context(primary_context(device)), "enter a GPU's context");
  calls_.swap_capture_mode(&capture_mode_);
}

ContextScope::~ContextScope() {
  calls_.swap_capture_mode(&capture_mode_);
  CUcontext popped = nullptr;
  calls_.pop_context(&popped);
}

}  // namespace shardwire::gpu
