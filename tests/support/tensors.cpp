#include "tests/support/tensors.hpp"

#include "core/random.hpp"
#include "core/tensor.hpp"
#include "gpu/copy.hpp"
#include "layout/copies.hpp"
#include "layout/mesh.hpp"
#include "tests/support/gpu.hpp"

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

/// Gives `use` the view's first element in host memory. For a GPU that is in a copy.
template <class Use>
void on_host(const TensorView& view, bool changes, const Use& use) {
  auto* first = static_cast<std::byte*>(view.data);
  const Device device = device_of(first);
  if (!device.is_gpu() || view.num_bytes() == 0) {
    use(first);
    return;
  }
  const Shape strides = byte_strides(view);
  const StridedCopy all = layout::copy_between(
      view.shape, static_cast<std::int64_t>(element_size(view.dtype)), strides, strides);
  const layout::Extent extent = layout::extent(all, layout::Side::Source);
  const TensorView copy = allocate_tensor({extent.size()}, DType::UInt8);
  gpu::copy_bytes(device, copy.data, first + extent.begin, extent.size());
  use(static_cast<std::byte*>(copy.data) - extent.begin);
  if (changes) gpu::copy_bytes(device, first + extent.begin, copy.data, extent.size());
}

template <class Visit>
void for_each_element(const Part& part, const Visit& visit) {
  constexpr bool kChanges = !std::is_invocable_v<Visit, std::int32_t, std::int64_t>;
  on_host(part.tensor, kChanges, [&](std::byte* first) {
    auto* data = reinterpret_cast<std::int32_t*>(first);
    for_each_offset(
        part.tensor, part.slice, part.global_shape.value_or(part.tensor.shape),
        [&](std::int64_t offset, std::int64_t position) { visit(data[offset / 4], position); });
  });
}

Part blank_part(const std::string& key, const Shape& global_shape, const AnySlice& slice,
                Storage storage) {
  return {key, blank_tensor(local_shape(slice, global_shape), storage), slice, global_shape};
}

}  // namespace

TensorView blank_tensor(const Shape& shape, Storage storage) {
  if (storage == Storage::Host) return allocate_tensor(shape, DType::Int32);
  load_driver();
  if (storage == Storage::Gpu) return allocate_tensor(shape, DType::Int32, Device::cuda());
  const auto chunks = allocate_chunks(count_bytes(shape, DType::Int32));
  return {.data = chunks.get(), .dtype = DType::Int32, .shape = shape, .owner = chunks};
}

MeshSlice rank_slice(const std::string& layout, std::int64_t rank, const Shape& global_shape) {
  return layout::MeshLayout::parse(layout).slice(rank, global_shape.size());
}

Part source_part(const std::string& key, const Shape& global_shape, const AnySlice& slice,
                 std::uint64_t seed, Storage storage) {
  Part part = blank_part(key, global_shape, slice, storage);
  fill(part, seed);
  return part;
}

Part poisoned_part(const std::string& key, const Shape& global_shape, const AnySlice& slice,
                   Storage storage) {
  Part part = blank_part(key, global_shape, slice, storage);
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
  on_host(view, false, [&](const std::byte* first) {
    for_each_offset(view, {}, view.shape, [&](std::int64_t offset, std::int64_t) {
      const std::byte* element = first + offset;
      bytes.insert(bytes.end(), element, element + element_size(view.dtype));
    });
  });
  return bytes;
}

}  // namespace shardwire::test
