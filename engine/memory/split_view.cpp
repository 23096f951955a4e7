#include "engine/memory/split_view.hpp"

#include <algorithm>
#include <utility>

#include "core/tensor/tensor.hpp"

namespace shardwire::engine {

std::optional<SplitView> SplitView::of(const Slice& box, const TensorView& view) {
  const std::int64_t elements = count_elements(view.shape);
  if (elements == 0 || elements != count_elements(box.shape)) return {};
  const Shape strides = byte_strides(view);
  SplitView split;
  split.box_ = box;
  split.view_ = view;
  split.view_.shape.clear();
  split.view_.strides.clear();
  std::size_t of_box = 0;
  std::int64_t step = box.shape.empty() ? 1 : box.shape.front();
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    const std::int64_t size = view.shape[dim];
    if (size == 1) continue;
    while (step == 1) step = box.shape[++of_box];
    if (step % size != 0) return {};
    step /= size;
    const std::int64_t stride = strides[dim] / static_cast<std::int64_t>(element_size(view.dtype));
    TensorView& kept = split.view_;
    if (!split.dims_.empty() && split.dims_.back().of_box == of_box &&
        kept.strides.back() == stride * size) {
      kept.shape.back() *= size;
      kept.strides.back() = stride;
      split.dims_.back().step = step;
      continue;
    }
    kept.shape.push_back(size);
    kept.strides.push_back(stride);
    split.dims_.push_back({of_box, step});
  }
  return split;
}

SplitView SplitView::narrow(std::size_t dim, std::int64_t start, std::int64_t count) const {
  SplitView part = *this;
  const auto [of_box, step] = dims_[dim];
  part.box_.offsets[of_box] += start * step;
  part.box_.shape[of_box] = count * step;
  part.view_.shape[dim] = count;
  part.view_.data =
      static_cast<std::byte*>(view_.data) +
      (start * view_.strides[dim] * static_cast<std::int64_t>(element_size(view_.dtype)));
  return part;
}

bool SplitView::is_outer(std::size_t dim) const {
  return dims_[dim].step > 1;
}

std::int64_t SplitView::count_unsplit() const {
  std::int64_t count = 1;
  for (std::size_t dim = 0; dim < dims_.size(); ++dim) {
    if (is_outer(dim)) count *= view_.shape[dim];
  }
  return count;
}

std::vector<SplitView> SplitView::unsplit() const {
  std::vector<SplitView> parts{*this};
  for (std::size_t dim = 0; dim < dims_.size(); ++dim) {
    if (!is_outer(dim)) continue;
    for (const SplitView& part : std::exchange(parts, {})) {
      for (std::int64_t i = 0; i < view_.shape[dim]; ++i) parts.push_back(part.narrow(dim, i, 1));
    }
  }
  for (SplitView& part : parts) {
    part.view_.shape = part.box_.shape;
    part.view_.strides.assign(box_.shape.size(), 1);
    part.dims_.clear();
    for (std::size_t dim = 0; dim < box_.shape.size(); ++dim) part.dims_.push_back({dim});
    for (std::size_t dim = 0; dim < dims_.size(); ++dim) {
      if (!is_outer(dim)) part.view_.strides[dims_[dim].of_box] = view_.strides[dim];
    }
  }
  return parts;
}

std::vector<SplitView> SplitView::cut(std::int64_t elements) const {
  std::vector<SplitView> parts{*this};
  std::int64_t each = count_elements(view_.shape);
  for (std::size_t dim = 0; dim < dims_.size() && each > elements; ++dim) {
    const std::int64_t size = view_.shape[dim];
    const std::int64_t count = std::max<std::int64_t>(elements / (each / size), 1);
    each = each / size * count;
    for (const SplitView& part : std::exchange(parts, {})) {
      for (std::int64_t start = 0; start < size; start += count) {
        parts.push_back(part.narrow(dim, start, std::min(count, size - start)));
      }
    }
  }
  return parts;
}

}  // namespace shardwire::engine
