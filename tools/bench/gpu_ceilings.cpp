#include "tools/bench/ceilings.hpp"

#ifdef SHARDWIRE_HAS_CUDA
#include <algorithm>
#include <limits>

#include "gpu/driver.hpp"
#include "gpu/streams.hpp"
#endif

namespace shardwire::tools::bench {

#ifdef SHARDWIRE_HAS_CUDA
namespace {

void launch_rows(const Rows& rows, CUstream stream) {
  if (rows.count == 1) {
    gpu::check(gpu::driver().copy(gpu::address_of(rows.destination), gpu::address_of(rows.source),
                                  rows.length, stream),
               "copy between GPU memories");
    return;
  }
  CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_DEVICE,
                     .srcDevice = gpu::address_of(rows.source),
                     .srcPitch = static_cast<std::size_t>(rows.source_stride),
                     .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                     .dstDevice = gpu::address_of(rows.destination),
                     .dstPitch = static_cast<std::size_t>(rows.destination_stride),
                     .WidthInBytes = static_cast<std::size_t>(rows.length),
                     .Height = static_cast<std::size_t>(rows.count)};
  gpu::check(gpu::driver().copy_rows(&copy, stream), "copy rows between GPU memories");
}

/// Launches all of `loops` on one stream, and waits once.
std::function<void()> launcher(std::vector<Rows> loops, PartsByOwner sources) {
  const Device device = device_of(loops.front().destination);
  return [device, loops = std::move(loops), kept = std::move(sources)] {
    gpu::run_on_own_stream(device, [&](void* stream) {
      for (const Rows& rows : loops) launch_rows(rows, static_cast<CUstream>(stream));
    });
  };
}

}  // namespace

std::vector<Baseline> gpu_copy_baselines(const PreparedCase& prepared, Device source_gpu) {
  std::vector<Rows> blocks;
  PartsByOwner block_sources;
  for (const std::vector<Part>& parts : prepared.destinations) {
    const std::int64_t size = total_bytes(parts);
    if (size == 0) continue;
    const TensorView source = allocate_tensor({size}, DType::UInt8, source_gpu);
    block_sources.push_back({{.tensor = source}});
    blocks.push_back({.source = static_cast<std::byte*>(source.data),
                      .destination = static_cast<std::byte*>(parts.front().tensor.data),
                      .length = size});
  }
  std::vector<Baseline> baselines = {{"cuMemcpy", launcher(blocks, block_sources), false}};

  PartsByOwner copies = copy_shards(prepared, {}, source_gpu);
  std::vector<Rows> loops = cut_into_rows(prepared.reshard, copies, prepared.destinations,
                                          std::numeric_limits<std::int64_t>::max() / 2);
  const bool strided = std::ranges::any_of(loops, [](const Rows& rows) { return rows.count > 1; });
  baselines.push_back({strided ? "cuMemcpy2DAsync loop" : "cuMemcpyAsync loop",
                       launcher(std::move(loops), std::move(copies))});
  return baselines;
}
#else
std::vector<Baseline> gpu_copy_baselines(const PreparedCase&, Device) {
  return {};
}
#endif

}  // namespace shardwire::tools::bench
