#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "gpu/kernels/delta.hpp"
#include "gpu/kernels/digest.hpp"
#include "shardwire/device.hpp"
#include "shardwire/strided_copy.hpp"

// Digests, hashes and deltas of a GPU's memory, whose other bytes stay there. Each call waits for
// the GPU once.
namespace shardwire::gpu {

/// The source of a copy on a GPU. Its destination offsets are places in a tensor or a slot.
struct PlacedBytes {
  std::byte* data = nullptr;
  StridedCopy copy;
  std::uint32_t tag = 0;  ///< Names the sum that its digest is added to.
};

/// Adds what `layout::digest_on_host` would give for each.
void add_digests(Device device, std::span<const PlacedBytes> all, std::span<std::uint64_t> sums);

/// The first of `sums` is for `first_tag`.
void add_hashes(Device device, std::span<const Window> windows, std::uint32_t first_tag,
                std::span<std::uint64_t> sums);

/// A delta on the host, of a slot whose bytes lie in pieces on a GPU.
struct Delta {
  std::span<const PlacedBytes> pieces;
  std::int64_t slot_bytes = 0;
  std::span<std::byte> records;
  std::span<const DeltaCheckpoint> checkpoints;
};

/// Gives the records their values. Returns the slot's digest.
std::uint64_t fill_delta(Device device, const Delta& delta);
/// Writes the records' values to the pieces. Returns the slot's digest after that.
std::uint64_t apply_delta(Device device, const Delta& delta);

}  // namespace shardwire::gpu
