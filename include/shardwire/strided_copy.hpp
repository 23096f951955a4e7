#pragma once

#include <cstdint>
#include <vector>

namespace shardwire {

/// Nested loops around one contiguous run. Every offset, length and stride is in bytes.
struct StridedCopy {
  /// Repeats all that is inside it `count` times, each time one stride further on at either end.
  struct Loop {
    std::int64_t count = 1;
    std::int64_t source_stride = 0;
    std::int64_t destination_stride = 0;

    bool operator==(const Loop&) const = default;
  };

  std::int64_t source_offset = 0;  ///< Of the first run; a negative stride goes below it.
  std::int64_t destination_offset = 0;
  std::int64_t run_length = 0;
  std::vector<Loop> loops{};  ///< Outermost first. With none, the copy is one byte range.

  bool operator==(const StridedCopy&) const = default;
};

}  // namespace shardwire
