#include "tools/checkpoint/packing.hpp"

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/tensor/dtype.hpp"
#include "core/text.hpp"
#include "tools/cli/console.hpp"

namespace shardwire::tools {
namespace {

std::string describe_packing(DType dtype) {
  return fmt::format("{} packs {} values into {}", to_string(dtype), values_per_element(dtype),
                     counted(element_size(dtype), "byte"));
}

}  // namespace

Shape shape_in_values(Shape elements, DType dtype) {
  const std::int64_t packed = values_per_element(dtype);
  if (packed == 1) return elements;
  if (elements.empty()) return {packed};
  elements.back() = checked_multiply(elements.back(), packed);
  return elements;
}

Shape shape_in_elements(Shape values, DType dtype) {
  const std::int64_t packed = values_per_element(dtype);
  if (packed == 1) return values;
  if (values.empty() || values.back() % packed != 0) {
    invalid(
        "the rows of the shape {} end inside a packed byte: {}; make the last dim a multiple of {}",
        format_shape(values), describe_packing(dtype), packed);
  }
  values.back() /= packed;
  return values;
}

Slice box_in_elements(Slice values, DType dtype) {
  const std::int64_t packed = values_per_element(dtype);
  if (packed == 1) return values;
  std::int64_t& offset = values.offsets.back();
  std::int64_t& size = values.shape.back();
  if (offset % packed != 0 || size % packed != 0) {
    invalid(
        "the slice {}:{} of the last dim cuts through a packed byte: {}; start and stop at "
        "multiples of {}",
        offset, offset + size, describe_packing(dtype), packed);
  }
  offset /= packed;
  size /= packed;
  return values;
}

void check_cuts(const layout::MeshLayout& mesh, std::int64_t rank, const Shape& elements,
                DType dtype) {
  const std::int64_t packed = values_per_element(dtype);
  if (packed == 1 || elements.empty()) return;
  const MeshSlice slice = mesh.slice(rank, elements.size());
  const Shape values = shape_in_values(elements, dtype);
  std::vector<layout::Interval> held = layout::mesh_intervals(slice, elements).back();
  for (layout::Interval& interval : held)
    interval = {interval.start * packed, interval.stop * packed};
  if (held == layout::mesh_intervals(slice, values).back()) return;
  invalid(
      "the layout {} cuts the shape {} through a packed byte: {}; shard another dim, or give each "
      "rank a multiple of {} values of the last",
      to_string(mesh), format_shape(values), describe_packing(dtype), packed);
}

}  // namespace shardwire::tools
