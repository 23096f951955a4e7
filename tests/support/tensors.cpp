#include "tests/support/tensors.hpp"

#include "core/random.hpp"
#include "core/tensor.hpp"
#include "layout/mesh.hpp"

namespace shardwire::test {
namespace {

std::int32_t value_at(std::int64_t position, std::uint64_t seed) {
  return static_cast<std::int32_t>(mix_bits(position + (seed << 40U)));
}

/// For each dim of a view, what each index adds to the element's offset and to its global position.
using Steps = std::vector<std::vector<std::pair<std::int64_t, std::int64_t>>>;

template <class Visit>
void walk(const Steps& steps, std::size_t dim, std::int64_t offset, std::int64_t position,
          const Visit& visit) {
  if (dim == steps.size()) return visit(offset, position);
  for (const auto& [offset_step, position_step] : steps[dim]) {
    walk(steps, dim + 1, offset + offset_step, position + position_step, visit);
  }
}

template <class Visit>
void for_each_offset(const TensorView& view, const AnySlice& slice, const Shape& global_shape,
                     const Visit& visit) {
  const layout::Selection selection = layout::select(slice, global_shape);
  const auto runs = selection.flat ? decltype(selection.runs){{*selection.flat}} : selection.runs;
  const Shape global_strides = selection.flat ? Shape{1} : dense_strides(global_shape);
  const Shape strides = byte_strides(view);
  Steps steps(runs.size());
  for (std::size_t dim = 0; dim < runs.size(); ++dim) {
    for (const layout::Run& run : runs[dim]) {
      for (std::int64_t index = run.start; index < run.stop; ++index) {
        steps[dim].emplace_back(std::ssize(steps[dim]) * strides[dim], index * global_strides[dim]);
      }
    }
  }
  walk(steps, 0, 0, 0, visit);
}

template <class Visit>
void for_each_element(const Part& part, const Visit& visit) {
  auto* data = static_cast<std::int32_t*>(part.tensor.data);
  for_each_offset(
      part.tensor, part.slice, part.global_shape.value_or(part.tensor.shape),
      [&](std::int64_t offset, std::int64_t position) { visit(data[offset / 4], position); });
}

Part blank_part(const std::string& key, const Shape& global_shape, const AnySlice& slice) {
  return {key, allocate_tensor(local_shape(slice, global_shape), DType::Int32), slice,
          global_shape};
}

}  // namespace

MeshSlice rank_slice(const std::string& layout, std::int64_t rank, const Shape& global_shape) {
  return layout::MeshLayout::parse(layout).slice(rank, global_shape.size());
}

Part source_part(const std::string& key, const Shape& global_shape, const AnySlice& slice,
                 std::uint64_t seed) {
  Part part = blank_part(key, global_shape, slice);
  fill(part, seed);
  return part;
}

Part poisoned_part(const std::string& key, const Shape& global_shape, const AnySlice& slice) {
  Part part = blank_part(key, global_shape, slice);
  poison(part);
  return part;
}

void fill(const Part& part, std::uint64_t seed) {
  for_each_element(part, [&](std::int32_t& element, auto at) { element = value_at(at, seed); });
}

bool holds(const Part& part, std::uint64_t seed) {
  bool same = true;
  for_each_element(
      part, [&](std::int32_t element, auto at) { same = same && element == value_at(at, seed); });
  return same;
}

void poison(const Part& part) {
  for_each_element(part, [](std::int32_t& element, auto) { element = kPoison; });
}

bool is_poisoned(const Part& part) {
  bool same = true;
  for_each_element(part, [&](std::int32_t element, auto) { same = same && element == kPoison; });
  return same;
}

std::vector<std::byte> bytes_of(const TensorView& view) {
  std::vector<std::byte> bytes;
  for_each_offset(view, {}, view.shape, [&](std::int64_t offset, std::int64_t) {
    const std::byte* element = static_cast<const std::byte*>(view.data) + offset;
    bytes.insert(bytes.end(), element, element + element_size(view.dtype));
  });
  return bytes;
}

}  // namespace shardwire::test
