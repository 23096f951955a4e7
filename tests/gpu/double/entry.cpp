// The way into the double: finding its calls, admitting them, and steering it.
#include <cudaTypedefs.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "tests/gpu/double/model.hpp"

namespace shardwire::test::cuda {
namespace {

pid_t starter = 0;  ///< The process that called cuInit.

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
constexpr std::array<std::string_view, 6> kUnsafeInCapture = {
    "cuEventQuery",      "cuMemAlloc",          "cuMemFree",
    "cuMemHostRegister", "cuMemHostUnregister", "cuStreamSynchronize"};

bool forked() {
  return starter != 0 && starter != ::getpid();
}

[[gnu::destructor]] void fail_on_violations() {
  if (forked()) return;
  const Lock lock(model().mutex);
  if (model().violations.empty()) return;
  std::fflush(nullptr);
  std::_Exit(70);
}

Model* make_model() {
  auto* made = new Model;
  const char* variable = std::getenv("CUDA_DOUBLE");
  const std::string_view words = variable != nullptr ? variable : "";
  made->behaviour.dmabuf = words.find("no_dmabuf") == std::string_view::npos;
  made->behaviour.needs_flush = words.find("needs_flush") != std::string_view::npos;
  return made;
}

void start() {
  Model& state = model();
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(visible != nullptr ? visible : "0,1");
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < kGpus; list.ignore()) {
    state.visible.push_back(gpu);
  }
  refuse_unless(!state.visible.empty(), CUDA_ERROR_NO_DEVICE);
  void* space = ::mmap(nullptr, kAddressSpace + kGranule, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  refuse_unless(space != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  state.first_address = aligned_up(std::bit_cast<CUdeviceptr>(space), kGranule);
  // Unlike a real driver's, each allocation here takes a descriptor.
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  state.initialised = true;
  starter = ::getpid();
}

void admit(const std::string& name, Needs needs) {
  Model& state = model();
  ++state.calls[name];
  refuse_unless(state.initialised || needs == Needs::Nothing, CUDA_ERROR_NOT_INITIALIZED);
  if (needs == Needs::Context) {
    const CUresult fault = current_context().fault;
    refuse_unless(fault == CUDA_SUCCESS, fault);
  }
  require(!state.behaviour.capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
              std::ranges::count(kUnsafeInCapture, name) == 0,
          "it spoils the graph that another thread is capturing",
          CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  const auto planned = state.injections.find(name);
  if (planned == state.injections.end() || planned->second.successes-- > 0) return;
  refuse_unless(planned->second.failures-- <= 0, planned->second.result);
}

class Steering final : public Control {
 public:
  void behave(const Behaviour& behaviour) override {
    const Lock lock(model().mutex);
    model().behaviour = behaviour;
    model().injections.clear();
    for (Context& context : model().contexts) context.fault = CUDA_SUCCESS;
  }
  Behaviour behaviour() override {
    const Lock lock(model().mutex);
    return model().behaviour;
  }
  void inject(const std::string& call, int successes, int result, int failures) override {
    const Lock lock(model().mutex);
    model().injections[call] = {successes, failures, static_cast<CUresult>(result)};
  }
  Census census() override {
    const Lock lock(model().mutex);
    Census census{.calls = model().calls};
    for (const auto& [address, mapping] : model().mappings) {
      ++(!mapping->pages           ? census.pinned_ranges
         : mapping->pages->foreign ? census.imports
                                   : census.allocations);
    }
    for (int gpu = 0; gpu < kGpus; ++gpu) {
      census.contexts += model().contexts[gpu].retained ? 1 : 0;
      census.bar_bytes += model().bar_bytes[gpu];
      census.unflushed_writes += model().unflushed[gpu].size();
    }
    census.host_traffic = model().host_traffic;
    return census;
  }
  std::vector<std::string> take_violations() override {
    const Lock lock(model().mutex);
    return std::exchange(model().violations, {});
  }
  bool is_device_pointer(const void* data) override {
    const Lock lock(model().mutex);
    return in_address_space(std::bit_cast<CUdeviceptr>(data));
  }
  std::unique_ptr<NicPages> attach_dmabuf(int fd, std::uint64_t offset,
                                          std::uint64_t size) override {
    const Lock lock(model().mutex);
    return cuda::attach_dmabuf(fd, offset, size);
  }
  std::unique_ptr<NicPages> pin_with_peermem(const void* data, std::uint64_t size) override {
    const Lock lock(model().mutex);
    return cuda::pin_with_peermem(std::bit_cast<CUdeviceptr>(data), size);
  }
};

/// A call, and the versions for which a real driver hands out the signature that it has here.
struct Symbol {
  std::string_view name;
  void* function = nullptr;
  int since = 0;
  int until = CUDA_VERSION + 1;
};

#define SYMBOL(name, version)                                                \
  Symbol {                                                                   \
    #name, reinterpret_cast<void*>(PFN_##name##_v##version{name}), (version) \
  }

const std::vector<Symbol>& symbols() {
  static const auto* const all = new std::vector{
      SYMBOL(cuCtxEnablePeerAccess, 4000),
      SYMBOL(cuCtxGetCurrent, 4000),
      SYMBOL(cuCtxGetStreamPriorityRange, 5050),
      SYMBOL(cuCtxPopCurrent, 4000),
      SYMBOL(cuCtxPushCurrent, 4000),
      Symbol{"cuCtxSynchronize", reinterpret_cast<void*>(cuCtxSynchronize), 2000, 13000},
      SYMBOL(cuDeviceCanAccessPeer, 4000),
      SYMBOL(cuDeviceGet, 2000),
      SYMBOL(cuDeviceGetAttribute, 2000),
      SYMBOL(cuDeviceGetCount, 2000),
      SYMBOL(cuDeviceGetName, 2000),
      SYMBOL(cuDeviceGetPCIBusId, 4010),
      SYMBOL(cuDeviceGetUuid, 11040),
      SYMBOL(cuDevicePrimaryCtxRetain, 7000),
      SYMBOL(cuEventCreate, 2000),
      SYMBOL(cuEventDestroy, 4000),
      SYMBOL(cuEventQuery, 2000),
      SYMBOL(cuEventRecord, 2000),
      SYMBOL(cuFlushGPUDirectRDMAWrites, 11030),
      SYMBOL(cuGetErrorString, 6000),
      SYMBOL(cuInit, 2000),
      SYMBOL(cuIpcCloseMemHandle, 4010),
      SYMBOL(cuIpcGetMemHandle, 4010),
      SYMBOL(cuIpcOpenMemHandle, 11000),
      SYMBOL(cuLaunchHostFunc, 10000),
      SYMBOL(cuLaunchKernel, 4000),
      SYMBOL(cuMemAddressFree, 10020),
      SYMBOL(cuMemAddressReserve, 10020),
      SYMBOL(cuMemAlloc, 3020),
      SYMBOL(cuMemAllocAsync, 11020),
      SYMBOL(cuMemAllocManaged, 6000),
      SYMBOL(cuMemCreate, 10020),
      SYMBOL(cuMemExportToShareableHandle, 10020),
      SYMBOL(cuMemFree, 3020),
      SYMBOL(cuMemGetAddressRange, 3020),
      SYMBOL(cuMemGetHandleForAddressRange, 11070),
      SYMBOL(cuMemHostGetDevicePointer, 3020),
      SYMBOL(cuMemHostRegister, 6050),
      SYMBOL(cuMemHostUnregister, 4000),
      SYMBOL(cuMemImportFromShareableHandle, 10020),
      SYMBOL(cuMemMap, 10020),
      SYMBOL(cuMemRelease, 10020),
      SYMBOL(cuMemRetainAllocationHandle, 11000),
      SYMBOL(cuMemSetAccess, 10020),
      SYMBOL(cuMemUnmap, 10020),
      SYMBOL(cuMemcpy2DAsync, 3020),
      SYMBOL(cuMemcpyAsync, 4000),
      SYMBOL(cuMemsetD8Async, 3020),
      SYMBOL(cuModuleGetFunction, 2000),
      SYMBOL(cuModuleLoadData, 2000),
      SYMBOL(cuPointerGetAttributes, 7000),
      SYMBOL(cuPointerSetAttribute, 6000),
      SYMBOL(cuStreamCreateWithPriority, 5050),
      SYMBOL(cuStreamDestroy, 4000),
      Symbol{"cuStreamGetCtx", reinterpret_cast<void*>(cuStreamGetCtx), 9020, 12050},
      SYMBOL(cuStreamSynchronize, 2000),
      SYMBOL(cuThreadExchangeStreamCaptureMode, 10010),
  };
  return *all;
}

}  // namespace

Model& model() {
  static Model* const state = make_model();
  return *state;
}

void require(bool kept, const char* rule, CUresult result) {
  if (!kept) throw Refusal{result, rule};
}

void refuse_unless(bool possible, CUresult result) {
  if (!possible) throw Refusal{result};
}

void violate(const std::string& what) {
  std::fprintf(stderr, "CUDA violation in process %d: %s\n", ::getpid(), what.c_str());
  model().violations.push_back(what);
}

CUresult enter(std::string_view name, Needs needs, const std::function<void(Lock&)>& body) {
  if (forked()) return CUDA_ERROR_NOT_INITIALIZED;
  const std::string bare(name.substr(0, name.find('_')));
  Lock lock(model().mutex);
  try {
    admit(bare, needs);
    body(lock);
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    if (refusal.rule != nullptr) violate(bare + ": " + refusal.rule);
    return refusal.result;
  }
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

Control* cuda_double_control() {
  static auto* const steering = new Steering;
  return steering;
}

CUresult cuInit(unsigned flags) {
  return enter(__func__, Needs::Nothing, [&](Lock&) {
    require(flags == 0, "flags must be 0");
    if (!model().initialised) start();
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return enter(__func__, Needs::Driver, [&](Lock&) { std::swap(*mode, capture_mode); });
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
          : result == CUDA_ERROR_NO_DEVICE   ? "no CUDA-capable device is detected"
                                             : "refused by the driver's double";
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  return enter(__func__, Needs::Nothing, [&](Lock&) {
    *function = nullptr;
    refuse_unless(version <= CUDA_VERSION, CUDA_ERROR_INVALID_VALUE);
    require(flags <= CU_GET_PROC_ADDRESS_LEGACY_STREAM, "the double has no per-thread variants");
    const auto found = std::ranges::find(symbols(), name, &Symbol::name);
    const bool known = found != symbols().end();
    require(!known || (version >= found->since && version < found->until),
            "that version gives another signature, or none");
    if (known) *function = found->function;
    if (status == nullptr) return;
    *status = known ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace shardwire::test::cuda
