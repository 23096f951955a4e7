#pragma once

#include <span>
#include <vector>

#include "gpu/copy.hpp"
#include "gpu/kernels/copy.hpp"

namespace shardwire::gpu {

/// The kernel's table for `copies`, in the widest units that their alignment allows.
std::vector<Move> plan_moves(std::span<const Copy> copies);

}  // namespace shardwire::gpu
