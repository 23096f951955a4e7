#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>

#include "core/limits.hpp"
#include "gpu/copy.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire::gpu {

/// Gets a part of a copy, whose source offsets count from host memory at `source`.
using HostVisitor = std::function<void(const StridedCopy& part, const std::byte* source)>;

/// Lets host code look at the source of `copy`, wherever that lies. A GPU's memory comes through a
/// small buffer, part by part; the destination's offsets stay as they were.
void visit_on_host(const StridedCopy& copy, const std::byte* source, const HostVisitor& visit);

inline constexpr std::int64_t kBounceBytes = 4 * kMiB;
/// Lends `kBounceBytes` of pinned memory, with its addresses on the host and on `device`.
void with_bounce_buffer(Device device,
                        const std::function<void(std::byte* on_host, std::byte* on_gpu)>& use);

/// Carries out the copies. Returns the first that has cast a finite value to infinity, if any.
std::optional<std::size_t> run_checked_copies(Device device, std::span<Copy> copies);

/// Whether `copy` would change nothing. Either end may be on a GPU.
bool equal_anywhere(const StridedCopy& copy, const std::byte* source, const std::byte* destination);

}  // namespace shardwire::gpu
