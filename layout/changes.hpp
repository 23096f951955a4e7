#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwire::layout {

inline constexpr std::int64_t kMarksPerWord = 64;

/// A bit for each element of a stretch of memory, set where the element has changed. Threads may
/// mark different elements at once.
struct Marks {
  std::uint64_t* words = nullptr;
  std::int64_t unit = 1;  ///< The size of an element: 1, 2, 4 or 8.

  /// Marks the elements that these bytes of the stretch touch.
  void set(std::int64_t offset, std::int64_t length) const;
};

/// The bits of word `word` that stand for the elements [first, end).
std::uint64_t bits_between(std::int64_t word, std::int64_t first, std::int64_t end);

/// Whole elements that are to be written at `offset` in a stretch.
struct NewValues {
  const std::byte* data;
  std::int64_t offset;
  std::int64_t length;
};

/// Writes `values` to the stretch at `destination`, and marks those that differ from the stretch at
/// `before`, which may be the same one. Where nothing differs it touches no mark.
void copy_and_mark(NewValues values, const std::byte* before, std::byte* destination, Marks marks);

}  // namespace shardwire::layout
