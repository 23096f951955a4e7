#pragma once

#include <span>
#include <vector>

#include "gpu/copy.hpp"
#include "gpu/digest.hpp"

namespace shardwire::gpu {

/// The kernel's table for `copies`, in the widest units that their alignment allows.
std::vector<Move> plan_moves(std::span<const Copy> copies);
/// The same for the digest kernel. `sums` is the address of the sum for tag 0.
std::vector<Move> plan_digests(std::span<const PlacedBytes> all, std::uint64_t sums);

}  // namespace shardwire::gpu
