#include "tests/support/tensors.hpp"

#include <functional>
#include <span>

#include "core/random.hpp"
#include "core/tensor/tensor.hpp"
#include "gpu/copy.hpp"
#include "layout/copies.hpp"
#include "layout/mesh.hpp"
#include "tests/support/gpu.hpp"

namespace shardwire::test {
namespace {

std::int32_t value_at(std::int64_t position, std::uint64_t seed) {
  return static_cast<std::int32_t>(mix_bits(position + (seed << 40U)));
}

/// Elements that follow each other in the whole tensor. The work is done a row at a time, since a
/// sanitizer makes each call cost many times what an element does.
struct Row {
  std::byte* first;
  std::int64_t stride;    ///< In bytes.
  std::int64_t position;  ///< Of the first, in the whole tensor.
  std::int64_t count;
};
using VisitRow = std::function<void(Row)>;

struct Dim {
  std::vector<layout::Interval> runs;
  std::int64_t stride;
  std::int64_t global_stride;
};

void walk(std::span<const Dim> dims, std::byte* first, std::int64_t position,
          const VisitRow& visit) {
  if (dims.empty()) {
    visit({first, 0, position, 1});
    return;
  }
  const Dim& dim = dims.front();
  std::int64_t offset = 0;
  for (const layout::Interval& run : dim.runs) {
    if (dims.size() == 1) {
      visit({first + offset, dim.stride, position + run.start, run.stop - run.start});
      offset += (run.stop - run.start) * dim.stride;
      continue;
    }
    for (std::int64_t index = run.start; index < run.stop; ++index, offset += dim.stride) {
      walk(dims.subspan(1), first + offset, position + (index * dim.global_stride), visit);
    }
  }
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

void for_each_row(const Part& part, bool changes, const VisitRow& visit) {
  const Shape global_shape = part.global_shape.value_or(part.tensor.shape);
  const layout::Selection selection = layout::select(part.slice, global_shape);
  const auto runs =
      selection.flat ? decltype(selection.intervals){{*selection.flat}} : selection.intervals;
  const Shape global_strides = selection.flat ? Shape{1} : dense_strides(global_shape);
  const Shape strides = byte_strides(part.tensor);
  if (part.tensor.num_elements() == 0) return;
  std::vector<Dim> dims;
  dims.reserve(runs.size());
  for (std::size_t dim = 0; dim < runs.size(); ++dim) {
    dims.push_back({runs[dim], strides[dim], global_strides[dim]});
  }
  on_host(part.tensor, changes, [&](std::byte* first) { walk(dims, first, 0, visit); });
}

/// The values for a seed, or poison.
struct Pattern {
  std::uint64_t seed = 0;
  bool poison = false;
};

void write_row(Row row, Pattern pattern) {
  for (std::int64_t i = 0; i < row.count; ++i) {
    *reinterpret_cast<std::int32_t*>(row.first + (i * row.stride)) =
        pattern.poison ? kPoison : value_at(row.position + i, pattern.seed);
  }
}

bool row_matches(Row row, Pattern pattern) {
  for (std::int64_t i = 0; i < row.count; ++i) {
    const std::int32_t wanted = pattern.poison ? kPoison : value_at(row.position + i, pattern.seed);
    if (*reinterpret_cast<const std::int32_t*>(row.first + (i * row.stride)) != wanted)
      return false;
  }
  return true;
}

void write_pattern(const Part& part, Pattern pattern) {
  for_each_row(part, true, [&](Row row) { write_row(row, pattern); });
}

bool matches_pattern(const Part& part, Pattern pattern) {
  bool same = true;
  for_each_row(part, false, [&](Row row) { same = same && row_matches(row, pattern); });
  return same;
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
  write_pattern(part, {.seed = seed});
}

bool holds(const Part& part, std::uint64_t seed) {
  return matches_pattern(part, {.seed = seed});
}

void poison(const Part& part) {
  write_pattern(part, {.poison = true});
}

bool is_poisoned(const Part& part) {
  return matches_pattern(part, {.poison = true});
}

std::vector<std::byte> bytes_of(const TensorView& view) {
  std::vector<std::byte> bytes;
  for_each_row({"", view}, false, [&](Row row) {
    for (std::int64_t i = 0; i < row.count; ++i) {
      const std::byte* element = row.first + (i * row.stride);
      bytes.insert(bytes.end(), element, element + element_size(view.dtype));
    }
  });
  return bytes;
}

}  // namespace shardwire::test
