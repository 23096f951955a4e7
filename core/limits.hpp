#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwire {

inline constexpr std::int64_t kKiB = 1024;
inline constexpr std::int64_t kMiB = 1024 * kKiB;
inline constexpr std::int64_t kGiB = 1024 * kMiB;

inline constexpr std::int64_t kCacheLineBytes = 64;
/// A copy of this size would only push useful data out of the caches.
inline constexpr std::int64_t kLargerThanCaches = 16 * kMiB;

inline constexpr std::size_t kMaxRank = 64;
/// Loops of one strided copy. More, with two turns each, would overflow any byte count.
inline constexpr std::size_t kMaxLoops = 64;
inline constexpr std::int64_t kMaxBoxesPerShard = 1 << 20;
inline constexpr std::size_t kMaxKeyBytes = 1024;
inline constexpr std::int64_t kMaxWorldSize = 1 << 20;
/// Buffers of one share.
inline constexpr std::size_t kMaxSnapshots = 16;
/// Of one key that is put, in all versions and volumes together.
inline constexpr std::size_t kMaxShardsPerKey = 1 << 16;
inline constexpr std::size_t kMaxMessageBytes = kGiB;

}  // namespace shardwire
