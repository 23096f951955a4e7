#include "tests/support/gpu.hpp"

#include <cstdlib>
#include <filesystem>

#include "core/checked.hpp"
#include "core/fail.hpp"

#if SHARDWIRE_TEST_CUDA
#include "tests/support/cuda_calls.hpp"
#endif

namespace shardwire::test {

bool built_with_gpu() {
  return SHARDWIRE_TEST_CUDA != 0;
}

bool gpu_is_promised() {
  return std::getenv("SHARDWIRE_TEST_GPU") != nullptr;
}

#if SHARDWIRE_TEST_CUDA

void* load_driver() {
  static void* const library = [] {
    const auto build = std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
    const std::string path =
        gpu_is_promised() ? "libcuda.so.1" : build / "tests/gpu/double/libcuda.so.1";
    void* loaded = ::dlopen(path.c_str(), RTLD_NOW);
    if (loaded == nullptr) fail(ErrorCode::Unsupported, "no GPU driver: {}", ::dlerror());
    gpu::driver();
    return loaded;
  }();
  return library;
}

namespace {

void map_chunks(CUdeviceptr base, std::int64_t size, const ChunkOptions& options) {
  const std::int64_t step = options.chunk_bytes;
  CUmemAllocationProp wanted{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                             .location = {CU_MEM_LOCATION_TYPE_DEVICE, options.device.cuda_index}};
  if (options.shareable) wanted.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  int may_reach_nic = 0;
  CUDA_CALL(cuDeviceGetAttribute, &may_reach_nic,
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, wanted.location.id);
  wanted.allocFlags.gpuDirectRDMACapable = options.for_nic ? may_reach_nic : 0;

  for (std::int64_t offset = 0; offset < size; offset += step) {
    CUmemGenericAllocationHandle chunk = 0;
    CUDA_CALL(cuMemCreate, &chunk, step, &wanted, 0);
    CUDA_CALL(cuMemMap, base + offset, step, 0, chunk, 0);
    CUDA_CALL(cuMemRelease, chunk);
  }
  const CUmemAccessDesc access{wanted.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUDA_CALL(cuMemSetAccess, base, size, &access, 1);
}

}  // namespace

void remap_chunks(void* data, std::int64_t size, const ChunkOptions& options) {
  const gpu::ContextScope scope(options.device);
  for (std::int64_t at = 0; at < size; at += options.chunk_bytes) {
    CUDA_CALL(cuMemUnmap, gpu::address_of(data) + at, options.chunk_bytes);
  }
  map_chunks(gpu::address_of(data), size, options);
}

std::shared_ptr<void> allocate_chunks(std::int64_t size, const ChunkOptions& options) {
  load_driver();
  const gpu::ContextScope scope(options.device);
  const std::int64_t step = options.chunk_bytes;
  size = round_up(std::max<std::int64_t>(size, 1), step);
  CUdeviceptr base = 0;
  CUDA_CALL(cuMemAddressReserve, &base, size, 0, 0, 0);
  map_chunks(base, size, options);
  return {gpu::to_pointer(base), [=](void*) {
            gpu::clean_up_in(gpu::primary_context(options.device), [&] {
              for (std::int64_t at = 0; at < size; at += step) {
                gpu::driver().unmap_chunk(base + at, step);
              }
              gpu::driver().free_addresses(base, size);
            });
          }};
}

#else

void* load_driver() {
  fail(ErrorCode::Unsupported, "this build has no GPU support");
}

void remap_chunks(void* /*data*/, std::int64_t /*size*/, const ChunkOptions& /*options*/) {
  fail(ErrorCode::Unsupported, "this build has no GPU support");
}

std::shared_ptr<void> allocate_chunks(std::int64_t /*size*/, const ChunkOptions& /*options*/) {
  fail(ErrorCode::Unsupported, "this build has no GPU support");
}

#endif

}  // namespace shardwire::test
