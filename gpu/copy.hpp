#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "shardwire/device.hpp"
#include "shardwire/dtype.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire::gpu {

/// A strided copy between memories that one GPU's kernels can reach.
struct Copy {
  const std::byte* source = nullptr;
  std::byte* destination = nullptr;
  StridedCopy copy;
  /// If these differ, it casts. The copy then counts in elements of the source's size at both ends.
  DType from = DType::UInt8;
  DType to = DType::UInt8;
  std::byte* overflowed = nullptr;  ///< If given, set to 1 when a finite value becomes infinite.
  /// If given, a bit for each element from `destination` on. It is set where the new value differs
  /// from that at the same distance from `before`. `from` and `to` must then be the elements'
  /// types.
  std::uint64_t* marks = nullptr;
  const std::byte* before = nullptr;
};

/// Loading the kernel may wait for the application's own. So it is done on the application's
/// thread, and not when a peer first asks, which may be what those kernels are waiting for.
void prepare_kernel(Device device);

/// Frees the GPU memory that launches have used for their tables. That waits for the GPU's work.
void release_idle_tables();

/// Carries out the copies with one kernel launch. They have finished when it returns or throws.
void run_copies(Device device, std::span<const Copy> copies);

/// A plain copy to, from or within a GPU. The host's end need not be pinned.
void copy_bytes(Device device, void* destination, const void* source, std::int64_t size);

}  // namespace shardwire::gpu
