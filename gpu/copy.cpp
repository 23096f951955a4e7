#include "gpu/copy.hpp"

#include <utility>
#include <vector>

#include "gpu/launch.hpp"
#include "gpu/moves.hpp"

namespace shardwire::gpu {

void run_copies(Device device, std::span<const Copy> copies) {
  std::vector<Move> moves = plan_moves(copies);
  if (moves.empty()) return;
  Queue::run(device, [&](Queue& queue) { queue.launch(Kernel::Move, std::move(moves)); });
}

void copy_bytes(Device device, void* destination, const void* source, std::int64_t size) {
  if (size == 0) return;
  Queue::run(device, [&](Queue& queue) { queue.copy(destination, source, size); });
}

}  // namespace shardwire::gpu
