#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"
#include "shardwire/device.hpp"

namespace shardwire::gpu {

/// What the driver allocated: one block, or chunks that are mapped side by side.
struct Allocation {
  enum class Kind : std::uint8_t {
    Block,    ///< From cudaMalloc.
    Chunks,   ///< From the virtual memory calls, as PyTorch's expandable segments are.
    Managed,  ///< From cudaMallocManaged. Only its own process can reach it.
    Other,    ///< From a memory pool, for one. Other processes cannot map it.
  };
  struct Chunk {
    std::int64_t size = 0;
    std::uint64_t buffer_id = 0;  ///< Never reused in a process, as addresses are.
    std::uint64_t block_id = 0;   ///< Of mapped memory: the pages, which the other need not follow.
    auto operator<=>(const Chunk&) const = default;
  };

  Device device;
  std::byte* data = nullptr;
  std::int64_t size = 0;
  Kind kind = Kind::Block;
  bool reaches_nic = false;   ///< Whether it was made fit for GPUDirect RDMA.
  std::vector<Chunk> chunks;  ///< A block is one chunk.

  auto operator<=>(const Allocation&) const = default;
};

/// The block, or the fewest chunks, that hold these bytes. Refuses bytes that are not all there.
Allocation find_allocation(const std::byte* data, std::int64_t size);

/// False once any of it has been freed, even if other memory has taken its address.
bool still_allocated(const Allocation& allocation);

/// A block of zeros.
std::shared_ptr<std::byte> allocate(Device device, std::int64_t size);
void clear(Device device, std::byte* data, std::int64_t size);

/// Makes the driver's synchronous copies to it finish before they return, as a NIC needs.
void prepare_for_nic(const Allocation& allocation);

/// A dmabuf of whole host pages, and where the allocation starts in it.
struct Dmabuf {
  FileDescriptor file;
  std::int64_t offset = 0;
};
Dmabuf export_dmabuf(const Allocation& allocation);

/// Makes whole pages of host memory reachable by kernels, on every GPU.
class PinnedPages : Immovable {
 public:
  PinnedPages(Device device, std::byte* data, std::int64_t size);

  /// Where that GPU's kernels find the first byte.
  [[nodiscard]] std::byte* on(Device device) const;

 private:
  std::shared_ptr<std::byte> pinned_;
};

}  // namespace shardwire::gpu
