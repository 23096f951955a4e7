#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <bit>
#include <cstddef>
#include <string_view>

#include "core/immovable.hpp"
#include "shardwire/device.hpp"

// Each call: its member of Driver, its name, and the version of its signature. A bare name could
// resolve to another signature, older or newer.
#define SHARDWIRE_CUDA_CALLS(CALL)                                  \
  CALL(init, cuInit, 2000)                                          \
  CALL(error_string, cuGetErrorString, 6000)                        \
  CALL(device_count, cuDeviceGetCount, 2000)                        \
  CALL(device_get, cuDeviceGet, 2000)                               \
  CALL(device_name, cuDeviceGetName, 2000)                          \
  CALL(device_uuid, cuDeviceGetUuid, 11040)                         \
  CALL(device_bus_id, cuDeviceGetPCIBusId, 4010)                    \
  CALL(device_attribute, cuDeviceGetAttribute, 2000)                \
  CALL(can_access_peer, cuDeviceCanAccessPeer, 4000)                \
  CALL(retain_context, cuDevicePrimaryCtxRetain, 7000)              \
  CALL(push_context, cuCtxPushCurrent, 4000)                        \
  CALL(pop_context, cuCtxPopCurrent, 4000)                          \
  CALL(synchronize_context, cuCtxSynchronize, 2000)                 \
  CALL(enable_peer_access, cuCtxEnablePeerAccess, 4000)             \
  CALL(priority_range, cuCtxGetStreamPriorityRange, 5050)           \
  CALL(pointer_attributes, cuPointerGetAttributes, 7000)            \
  CALL(set_pointer_attribute, cuPointerSetAttribute, 6000)          \
  CALL(allocate, cuMemAlloc, 3020)                                  \
  CALL(release_memory, cuMemFree, 3020)                             \
  CALL(address_range, cuMemGetAddressRange, 3020)                   \
  CALL(set_bytes, cuMemsetD8Async, 3020)                            \
  CALL(copy, cuMemcpyAsync, 4000)                                   \
  CALL(copy_rows, cuMemcpy2DAsync, 3020)                            \
  CALL(pin, cuMemHostRegister, 6050)                                \
  CALL(unpin, cuMemHostUnregister, 4000)                            \
  CALL(pinned_address, cuMemHostGetDevicePointer, 3020)             \
  CALL(export_range, cuMemGetHandleForAddressRange, 11070)          \
  CALL(flush_remote_writes, cuFlushGPUDirectRDMAWrites, 11030)      \
  CALL(ipc_export, cuIpcGetMemHandle, 4010)                         \
  CALL(ipc_open, cuIpcOpenMemHandle, 11000)                         \
  CALL(ipc_close, cuIpcCloseMemHandle, 4010)                        \
  CALL(retain_chunk, cuMemRetainAllocationHandle, 11000)            \
  CALL(release_chunk, cuMemRelease, 10020)                          \
  CALL(export_chunk, cuMemExportToShareableHandle, 10020)           \
  CALL(import_chunk, cuMemImportFromShareableHandle, 10020)         \
  CALL(reserve_addresses, cuMemAddressReserve, 10020)               \
  CALL(free_addresses, cuMemAddressFree, 10020)                     \
  CALL(map_chunk, cuMemMap, 10020)                                  \
  CALL(unmap_chunk, cuMemUnmap, 10020)                              \
  CALL(set_access, cuMemSetAccess, 10020)                           \
  CALL(create_stream, cuStreamCreateWithPriority, 5050)             \
  CALL(stream_context, cuStreamGetCtx, 9020)                        \
  CALL(swap_capture_mode, cuThreadExchangeStreamCaptureMode, 10010) \
  CALL(synchronize_stream, cuStreamSynchronize, 2000)               \
  CALL(create_event, cuEventCreate, 2000)                           \
  CALL(record_event, cuEventRecord, 2000)                           \
  CALL(query_event, cuEventQuery, 2000)                             \
  CALL(destroy_event, cuEventDestroy, 4000)                         \
  CALL(load_module, cuModuleLoadData, 2000)                         \
  CALL(module_function, cuModuleGetFunction, 2000)                  \
  CALL(launch, cuLaunchKernel, 4000)

namespace shardwire::gpu {

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares the member.
#define SHARDWIRE_CUDA_MEMBER(member, name, version) PFN_##name##_v##version member;
  SHARDWIRE_CUDA_CALLS(SHARDWIRE_CUDA_MEMBER)
#undef SHARDWIRE_CUDA_MEMBER
};

/// Loads and starts the driver once, on first use. Throws Unsupported if that fails.
const Driver& driver();

/// The driver if something else has loaded it, else null. Without it there is no GPU memory.
const Driver* driver_in_use();

/// Throws "cannot <action>: <reason>" unless the call succeeded.
void check(CUresult result, std::string_view action);

/// Refuses a device that this process does not have.
CUdevice handle_of(Device device);

/// The one that the CUDA runtime, and so PyTorch, uses. It is never released.
CUcontext primary_context(Device device);

/// Makes the device's primary context current on this thread, and then puts back what was.
/// Meanwhile this thread's waits do not spoil a CUDA graph that another thread is capturing.
class ContextScope : Immovable {
 public:
  explicit ContextScope(Device device);
  ~ContextScope();

 private:
  const Driver& calls_ = driver();
  CUstreamCaptureMode capture_mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Makes driver calls in a destructor: nothing is left to free once the driver has shut down.
template <class Calls>
void clean_up_in(CUcontext context, const Calls& calls) {
  if (driver().push_context(context) != CUDA_SUCCESS) return;
  CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  driver().swap_capture_mode(&capture_mode);
  calls();
  driver().swap_capture_mode(&capture_mode);
  driver().pop_context(&context);
}

inline CUdeviceptr address_of(const void* data) {
  return std::bit_cast<CUdeviceptr>(data);
}

inline std::byte* to_pointer(CUdeviceptr address) {
  return std::bit_cast<std::byte*>(address);
}

}  // namespace shardwire::gpu
