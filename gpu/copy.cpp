#include "gpu/copy.hpp"

#include <vector>

#include "gpu/launch.hpp"
#include "gpu/moves.hpp"
#include "gpu/pool.hpp"
#include "gpu/streams.hpp"

namespace shardwire::gpu {

void run_copies(Device device, std::span<const Copy> copies) {
  const std::vector<Move> moves = plan_moves(copies);
  if (moves.empty()) return;
  const std::size_t size = moves.size() * sizeof(Move);
  const auto room = borrow<TableRoom>(device);
  const Launch launch{room->reserve(device, size), static_cast<std::uint32_t>(moves.size()),
                      moves.back().first_block + count_blocks(moves.back())};
  run_on_own_stream(device, [&](void* stream) {
    queue_copy(launch.table, moves.data(), size, stream);
    queue_kernel(device, kKernelName, launch, stream);
  });
}

void copy_bytes(Device device, void* destination, const void* source, std::int64_t size) {
  if (size == 0) return;
  run_on_own_stream(device, [&](void* stream) { queue_copy(destination, source, size, stream); });
}

}  // namespace shardwire::gpu
