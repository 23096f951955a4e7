#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/bytes.hpp"
#include "gpu/devices.hpp"
#include "gpu/memory.hpp"

// One process's GPU memory in another on the same host. Each of these throws Unsupported or System
// where the driver has no way.
namespace shardwire::gpu {

/// The IPC handle of a block. It gives all of the block, for writing too.
Bytes export_block(const Allocation& allocation);

/// The chunk that starts at `data`, as a file that another process can map.
FileDescriptor export_chunk(Device device, std::byte* data);

/// Another process's memory, as the kernels of one GPU see it. It is closed with the last copy.
using Imported = std::shared_ptr<const std::byte>;

Imported open_block(Device device, const Uuid& owner_gpu, ByteSpan handle);

/// Maps chunks side by side, read-only. `files(first)` gives some, from that chunk on.
Imported open_chunks(Device device, const Uuid& owner_gpu, std::span<const std::int64_t> sizes,
                     const std::function<std::vector<FileDescriptor>(std::size_t)>& files);

/// A process cannot open its own handles, and needs only the way from one GPU to the other.
Imported open_own(Device device, const Allocation& allocation);

}  // namespace shardwire::gpu
