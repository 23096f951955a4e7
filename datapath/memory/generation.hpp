#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace shardwire::datapath {

inline constexpr std::int64_t kGenerationBytes = sizeof(std::uint64_t);

/// Changes a word that readers check after their data has landed. Whoever sees a write that this
/// thread makes afterwards also sees the new word.
inline void set_generation(std::byte* word, std::uint64_t generation) {
  // A read-modify-write orders later writes as a fence would, and ThreadSanitizer understands it.
  std::atomic_ref(*reinterpret_cast<std::uint64_t*>(word)).exchange(generation);
}

}  // namespace shardwire::datapath
