// The double's GPUs and their contexts.
#include <algorithm>
#include <cstdio>
#include <cstring>

#include "tests/gpu/double/model.hpp"

namespace shardwire::test::cuda {
namespace {

/// A thread's stack of contexts. It has no destructor, since calls go on during exit.
thread_local std::array<Context*, 16> context_stack;
thread_local std::size_t context_depth = 0;

Context& context_of(CUcontext handle) {
  for (Context& context : model().contexts) {
    if (context.retained && handle == reinterpret_cast<CUcontext>(&context)) return context;
  }
  throw Refusal{CUDA_ERROR_INVALID_CONTEXT, "no such context"};
}

int attribute_value(CUdevice_attribute attribute) {
  const Behaviour& behaviour = model().behaviour;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return behaviour.dmabuf ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return behaviour.needs_flush ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE
                                   : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      return CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 8;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH:
      return INT32_MAX;
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "the double lacks this attribute"};
  }
}

}  // namespace

Context& current_context() {
  require(context_depth > 0, "this thread has no current context", CUDA_ERROR_INVALID_CONTEXT);
  return *context_stack.at(context_depth - 1);
}

int gpu_of(CUdevice ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(model().visible), "no such device",
          CUDA_ERROR_INVALID_DEVICE);
  return model().visible[ordinal];
}

int ordinal_of(int gpu) {
  const auto found = std::ranges::find(model().visible, gpu);
  return found == model().visible.end() ? -1 : static_cast<int>(found - model().visible.begin());
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuDeviceGetCount(int* count) {
  return enter(__func__, Needs::Driver, [&](Lock&) { *count = std::ssize(model().visible); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return enter(__func__, Needs::Driver, [&](Lock&) { *device = ordinal_of(gpu_of(ordinal)); });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  return enter(__func__, Needs::Driver,
               [&](Lock&) { std::snprintf(name, size, "Double GPU %d", gpu_of(device)); });
}

CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  return enter(__func__, Needs::Driver,
               [&](Lock&) { std::snprintf(id, size, "0000:%02X:00.0", 0xda + gpu_of(device)); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return enter(__func__, Needs::Driver,
               [&](Lock&) { std::memset(uuid, 0xa0 + gpu_of(device), sizeof *uuid); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    gpu_of(device);
    *value = attribute_value(attribute);
  });
}

CUresult cuDeviceCanAccessPeer(int* possible, CUdevice device, CUdevice peer) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    *possible = gpu_of(device) != gpu_of(peer) && model().behaviour.peer_access ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    const int gpu = gpu_of(device);
    Context& context = model().contexts.at(gpu);
    if (!context.retained) {
      context = {.gpu = gpu, .retained = true, .legacy = std::make_shared<Stream>(Stream{gpu})};
      context.streams.push_back(context.legacy);
    }
    *handle = reinterpret_cast<CUcontext>(&context);
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    require(context_depth < context_stack.size(), "contexts are pushed and never popped");
    Context* context = &context_of(handle);
    context_stack.at(context_depth++) = context;
  });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    Context& context = current_context();
    if (handle != nullptr) *handle = reinterpret_cast<CUcontext>(&context);
    --context_depth;
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    *handle = context_depth > 0 ? reinterpret_cast<CUcontext>(&current_context()) : nullptr;
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned flags) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    Context& context = current_context();
    const int peer = context_of(handle).gpu;
    require(flags == 0, "flags must be 0");
    require(peer != context.gpu, "a context is not its own peer", CUDA_ERROR_INVALID_CONTEXT);
    refuse_unless(model().behaviour.peer_access, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    refuse_unless(!std::exchange(context.peers.at(peer), true),
                  CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace shardwire::test::cuda
