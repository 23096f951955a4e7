#include "engine/memory/checked_part.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/fail.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "engine/memory/views.hpp"
#include "engine/records/record_keys.hpp"

namespace shardwire::engine {
namespace {

std::vector<std::size_t> dim_order_for(const Part& part, std::size_t rank) {
  const MemoryFormat format = part.tensor.properties.memory_format;
  std::vector<std::size_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (format == MemoryFormat::ChannelsLast) {
    if (rank != 4 && rank != 5) invalid("channels-last needs 4 or 5 dims, not {}", rank);
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  const Shape& strides = part.tensor.strides;
  if (format == MemoryFormat::Preserve && strides.size() == rank &&
      std::ranges::count(strides, 0) == 0) {
    // Where strides tie, the dim of one element is the faster.
    std::ranges::stable_sort(order, std::greater{}, [&](std::size_t dim) {
      return std::pair(std::abs(strides[dim]), part.tensor.shape[dim] > 1);
    });
  }
  return std::ranges::is_sorted(order) ? std::vector<std::size_t>{} : order;
}

CheckedPart check_unnamed(const Part& part, ValueKind kind) {
  if (part.staged) invalid("only a subscription takes a staged part");
  const bool whole = std::holds_alternative<Whole>(part.slice);
  if (!whole && !part.global_shape) invalid("a slice needs the tensor's global shape");
  CheckedPart checked{.view = footprint_of(part.tensor)};
  Form& form = checked.form;
  form.type = {kind, part.tensor.dtype, part.global_shape.value_or(part.tensor.shape)};
  count_bytes(form.type.shape, form.type.dtype);
  form.properties = part.tensor.properties;
  form.shard = {layout::select(part.slice, form.type.shape), 0, checked.view.strides};
  if (const Shape local = layout::local_shape(form.shard.selection); local != part.tensor.shape) {
    invalid("the tensor has shape {}, but the slice {} of {} has shape {}",
            format_shape(part.tensor.shape), layout::to_string(form.shard.selection),
            format_shape(form.type.shape), format_shape(local));
  }
  form.dim_order = dim_order_for(part, form.type.shape.size());
  return checked;
}

}  // namespace

std::int64_t CheckedPart::store_as(DType dtype) {
  form.type.dtype = dtype;
  const bool ordered = form.dim_order.size() == view.shape.size();
  form.shard.strides = dense_strides(view.shape, static_cast<std::int64_t>(element_size(dtype)),
                                     ordered ? form.dim_order : std::vector<std::size_t>{});
  return count_bytes(view.shape, dtype);
}

CheckedPart check_part(const Part& part, ValueKind kind) {
  record_keys::check(part.key, "key");
  try {
    return check_unnamed(part, kind);
  } catch (const Error& error) {
    throw in_context(fmt::format("cannot publish '{}'", part.key), error);
  }
}

CheckedPart scales_of(const Form& weight, const BlockShape& block) {
  CheckedPart scales;
  scales.form.type = {ValueKind::Tensor, DType::Float32, scale_shape(weight.type.shape, block)};
  scales.form.shard.selection = scale_selection(weight.shard.selection, weight.type.shape, block);
  scales.form.per_rank = weight.per_rank;
  scales.view.shape = layout::local_shape(scales.form.shard.selection);
  return scales;
}

}  // namespace shardwire::engine
