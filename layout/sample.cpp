#include "layout/sample.hpp"

#include <algorithm>

#include "core/tensor.hpp"

namespace shardwire::layout {

Sample sample_of(const Shape& shape, const Shape& strides, std::int64_t element_size) {
  const std::int64_t elements = count_elements(shape);
  if (elements == 0) return {};
  Sample sample{.elements = 1, .stride = element_size};

  // A window lies along the last dim that is longer than one.
  std::size_t dims = shape.size();
  while (dims > 0 && shape[dims - 1] == 1) --dims;
  if (dims == 0) return sample;
  sample.elements = std::min(shape[dims - 1], kWindowBytes / element_size);
  sample.stride = strides[dims - 1];

  std::int64_t left = std::clamp<std::int64_t>(elements / (16384 / element_size), 2, 32);
  for (std::size_t dim = 0; dim < dims; ++dim) {
    const std::int64_t width = dim + 1 == dims ? sample.elements : 1;
    const std::int64_t room = shape[dim] - width;
    const std::int64_t count = std::min(left, (shape[dim] + width - 1) / width);
    if (count > 1) {
      sample.windows.push_back({count, room / (count - 1) * strides[dim]});
      left /= count;
    } else if (!sample.windows.empty()) {
      // With no window to spare for this dim, the others cross it along a diagonal.
      StridedCopy::Loop& outermost = sample.windows.front();
      outermost.source_stride += room / (outermost.count - 1) * strides[dim];
    }
  }
  return sample;
}

Selection thinned(const Selection& box) {
  Selection thin = box;
  std::int64_t left = 32;
  std::int64_t width = 16;
  for (auto runs = thin.runs.rbegin(); runs != thin.runs.rend(); ++runs, width = 1) {
    const Run whole = runs->front();
    const std::int64_t length = std::min(width, whole.size());
    // Runs may not touch.
    const auto count = std::clamp<std::int64_t>(std::min(left, whole.size() / (2 * length)), 1, 4);
    const std::int64_t step = count > 1 ? (whole.size() - length) / (count - 1) : 0;
    runs->clear();
    for (std::int64_t i = 0; i < count; ++i) {
      runs->push_back({whole.start + (i * step), whole.start + (i * step) + length});
    }
    left /= count;
  }
  return thin;
}

}  // namespace shardwire::layout
