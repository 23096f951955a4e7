#pragma once

#include <cstdint>

#include "layout/selection.hpp"

namespace shardwire::layout {

inline constexpr std::int64_t kWindowBytes = 32;

/// A few short windows spread over a view. Which elements they hold depends on the shape alone, so
/// views with any strides can be compared. The first window starts at the first element, where a
/// change that is still in progress shows first.
struct Sample {
  Shape starts;               ///< In bytes from the first element.
  std::int64_t elements = 0;  ///< In each window, of at most `kWindowBytes` in all.
  std::int64_t stride = 0;    ///< Between those.
};

/// One window for each 32 KiB, but from 4 to 256. `strides` are in bytes.
Sample sample_of(const Shape& shape, const Shape& strides, std::int64_t element_size);

/// Some hundreds of elements at most, spread over a box.
Selection thinned(const Selection& box);

}  // namespace shardwire::layout
