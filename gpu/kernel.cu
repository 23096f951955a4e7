#include "gpu/kernel.hpp"

namespace shardwire::gpu {

// Four blocks keep a multiprocessor's memory busy, and leave each thread the registers it needs.
extern "C" __global__ void __launch_bounds__(kBlockThreads, 4)
    shardwire_move(const Move* __restrict__ moves, std::uint32_t count) {
  __shared__ Tile tile;
  const Move& move = find_move(moves, count, blockIdx.x);
  run_thread(move, blockIdx.x, threadIdx.x, Pass::Load, tile);
  if (move.kind != Move::Kind::Transpose) return;
  __syncthreads();
  run_thread(move, blockIdx.x, threadIdx.x, Pass::Store, tile);
}

}  // namespace shardwire::gpu
