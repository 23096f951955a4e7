#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "layout/copies.hpp"

namespace shardwire::layout {

/// Whether the destination is about to be read again, or should bypass the cache.
enum class Reuse : std::uint8_t { Soon, Later };

/// Carries out `copy`, whose offsets count from `source` and `destination`, on this thread.
void copy_on_host(const StridedCopy& copy, const std::byte* source, std::byte* destination,
                  Reuse reuse = Reuse::Soon);

/// In a list of small copies each misses the caches, so the one this far ahead is prefetched.
inline constexpr std::size_t kCopiesAhead = 12;
/// Starts to fetch the first few cache lines of one side of `copy`, whose offsets count from
/// `base`.
void prefetch(const StridedCopy& copy, Side side, const std::byte* base);

/// For a pass in order: starts to fetch the line 2 KiB on, which may lie outside the memory.
inline void prefetch_onward(const void* address) {
  __builtin_prefetch(std::bit_cast<const void*>(std::bit_cast<std::uintptr_t>(address) + 2048));
}

/// Whether `copy_on_host` would change nothing.
bool equal_on_host(const StridedCopy& copy, const std::byte* source, const std::byte* destination);

/// A checksum of what `copy` would write and at which destination offsets. The digests of copies
/// add up (modulo 2^64) to the same sum however the bytes are cut into copies.
std::uint64_t digest_on_host(const StridedCopy& copy, const std::byte* source);
/// The same for one contiguous run, which would be written at `offset`.
std::uint64_t digest_run(const std::byte* bytes, std::uint64_t length, std::uint64_t offset);

}  // namespace shardwire::layout
