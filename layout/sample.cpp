#include "layout/sample.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "core/tensor/tensor.hpp"

namespace shardwire::layout {

Sample sample_of(const Shape& shape, const Shape& strides, std::int64_t element_size) {
  const std::int64_t elements = count_elements(shape);
  if (elements == 0) return {};

  // A window lies along the last dim that is longer than one.
  std::size_t dims = shape.size();
  while (dims > 0 && shape[dims - 1] == 1) --dims;
  if (dims == 0) return {{0}, 1, element_size};
  Sample sample{{}, std::min(shape[dims - 1], kWindowBytes / element_size), strides[dims - 1]};
  const std::int64_t count =
      std::min(std::clamp<std::int64_t>(elements / (32768 / element_size), 4, 256),
               (elements + sample.elements - 1) / sample.elements);
  sample.starts.resize(count);

  // Evenly along the first dim, and along each other by multiples of an irrational number of its
  // own. The last window ends at the last element.
  constexpr std::array kSteps = {std::numbers::phi, std::numbers::sqrt2, std::numbers::sqrt3,
                                 std::numbers::e};
  double step = 0;
  std::size_t used = 0;
  for (std::size_t dim = 0; dim < dims; ++dim) {
    const std::int64_t room = shape[dim] - (dim + 1 == dims ? sample.elements : 1);
    if (room == 0) continue;
    for (std::int64_t i = 1; i < count; ++i) {
      const double turns = static_cast<double>(i) * step;
      const double share = step == 0 ? static_cast<double>(i) / static_cast<double>(count - 1)
                                     : turns - std::floor(turns);
      const auto index = static_cast<std::int64_t>(share * static_cast<double>(room + 1));
      sample.starts[i] += (i + 1 == count ? room : std::min(index, room)) * strides[dim];
    }
    step = kSteps.at(used++ % kSteps.size());
  }
  return sample;
}

Selection thinned(const Selection& box) {
  Selection thin = box;
  std::int64_t left = 32;
  std::int64_t width = 16;
  for (auto intervals = thin.intervals.rbegin(); intervals != thin.intervals.rend();
       ++intervals, width = 1) {
    const Interval whole = intervals->front();
    const std::int64_t length = std::min(width, whole.size());
    // Intervals may not touch.
    const auto count = std::clamp<std::int64_t>(std::min(left, whole.size() / (2 * length)), 1, 4);
    const std::int64_t step = count > 1 ? (whole.size() - length) / (count - 1) : 0;
    intervals->clear();
    for (std::int64_t i = 0; i < count; ++i) {
      intervals->push_back({whole.start + (i * step), whole.start + (i * step) + length});
    }
    left /= count;
  }
  return thin;
}

}  // namespace shardwire::layout
