#include "gpu/kernels/copy.hpp"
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

}  // namespace shardwire::gpu
