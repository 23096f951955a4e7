#include "gpu/kernels/copy.hpp"
#include "gpu/kernels/delta.hpp"
#include "gpu/kernels/digest.hpp"
#include "gpu/kernels/quantize.hpp"

namespace shardwire::gpu {

// Four blocks keep a multiprocessor's memory busy, and leave each thread the registers it needs.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 4)
    shardwire_move(const Move* __restrict__ moves, std::uint32_t count) {
  __shared__ Tile tile;
  const Move& move = find_job(moves, count, blockIdx.x);
  run_thread(move, blockIdx.x, threadIdx.x, Pass::Load, tile);
  if (move.kind != Move::Kind::Transpose) return;
  __syncthreads();
  run_thread(move, blockIdx.x, threadIdx.x, Pass::Store, tile);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 4)
    shardwire_quantize(const QuantizeJob* __restrict__ jobs, std::uint32_t count) {
  __shared__ Maxima maxima;
  const QuantizeJob& job = find_job(jobs, count, blockIdx.x);
  const QuantizeTask task = task_of(job, blockIdx.x);
  run_thread(job, task, threadIdx.x, QuantizeStep::Measure, maxima);
  __syncthreads();
  run_thread(job, task, threadIdx.x, QuantizeStep::Fold, maxima);
  __syncthreads();
  run_thread(job, task, threadIdx.x, QuantizeStep::Encode, maxima);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, 4)
    shardwire_digest(const Move* __restrict__ moves, std::uint32_t count) {
  const Move& move = find_job(moves, count, blockIdx.x);
  unsigned long long sum = digest_share(move, blockIdx.x, threadIdx.x);
  // A warp adds up first, since atomic operations on one address take turns.
  for (int distance = warpSize / 2; distance > 0; distance /= 2) {
    sum += __shfl_down_sync(0xffffffffU, sum, distance);
  }
  if (threadIdx.x % warpSize == 0) add_to_sum(move.result, sum);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    shardwire_hash(const HashJob* __restrict__ job, std::uint32_t /*count*/) {
  run_thread(*job, (blockIdx.x * kBlockThreads) + threadIdx.x);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads)
    shardwire_delta(const DeltaJob* __restrict__ job, std::uint32_t /*count*/) {
  run_thread(*job, (blockIdx.x * kBlockThreads) + threadIdx.x);
}

}  // namespace shardwire::gpu
