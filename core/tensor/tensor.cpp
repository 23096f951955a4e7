#include "core/tensor/tensor.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/mapping.hpp"
#include "core/text.hpp"

namespace shardwire {

std::int64_t count_elements(const Shape& shape) {
  if (shape.size() > kMaxRank) {
    fail(ErrorCode::LimitExceeded, "a tensor may have {} dims, not {}", kMaxRank, shape.size());
  }
  // Empty dims count as 1 here, so that an empty tensor's strides cannot overflow either.
  std::int64_t count = 1;
  for (const std::int64_t size : shape) {
    if (size < 0) invalid("the shape {} has a negative size", format_shape(shape));
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count)) {
      invalid("the size of shape {} overflows 64 bits", format_shape(shape));
    }
  }
  return std::ranges::find(shape, 0) == shape.end() ? count : 0;
}

std::int64_t count_bytes(const Shape& shape, DType dtype) {
  return checked_multiply(count_elements(shape), static_cast<std::int64_t>(element_size(dtype)));
}

Shape dense_strides(const Shape& shape, std::int64_t unit, std::span<const std::size_t> order) {
  Shape strides(shape.size());
  for (std::size_t i = shape.size(); i-- > 0;) {
    const std::size_t dim = order.empty() ? i : order[i];
    strides[dim] = unit;
    unit = checked_multiply(unit, std::max<std::int64_t>(shape[dim], 1));
  }
  return strides;
}

Shape byte_strides(const TensorView& view) {
  if (view.properties.layout != TensorLayout::Strided) {
    constexpr std::array kNames = {"strided",    "sparse_coo", "sparse_csr",
                                   "sparse_csc", "sparse_bsr", "sparse_bsc"};
    fail(ErrorCode::Unsupported, "the layout {} cannot be moved; make the tensor dense first",
         kNames.at(static_cast<std::size_t>(view.properties.layout)));
  }
  if (view.num_bytes() > 0 && view.data == nullptr) {
    invalid("a tensor of shape {} has no data", format_shape(view.shape));
  }
  const auto unit = static_cast<std::int64_t>(element_size(view.dtype));
  if (view.strides.empty()) return dense_strides(view.shape, unit);
  if (view.strides.size() != view.shape.size()) {
    invalid("the strides {} do not fit the shape {}", format_shape(view.strides),
            format_shape(view.shape));
  }
  Shape strides = view.strides;
  for (std::int64_t& stride : strides) stride = checked_multiply(stride, unit);
  return strides;
}

std::int64_t TensorView::num_elements() const {
  return count_elements(shape);
}

std::int64_t TensorView::num_bytes() const {
  return count_bytes(shape, dtype);
}

TensorView allocate_tensor(const Shape& shape, DType dtype) {
  TensorView tensor{.dtype = dtype, .shape = shape};
  const std::int64_t size = tensor.num_bytes();
  if (size >= kMiB) {
    auto pages = Mapping::anonymous(size);
    tensor.data = pages->data();
    tensor.owner = std::move(pages);
  } else {
    struct alignas(64) CacheLine {
      std::array<std::byte, 64> bytes;
    };
    auto lines = std::make_shared<std::vector<CacheLine>>((size / sizeof(CacheLine)) + 1);
    tensor.data = lines->data();
    tensor.owner = std::move(lines);
  }
  return tensor;
}

}  // namespace shardwire
