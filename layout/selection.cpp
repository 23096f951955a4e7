#include "layout/selection.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "layout/mesh.hpp"

namespace shardwire {
namespace layout {
namespace {

constexpr std::size_t kRunsShown = 4;

Selection resolve(const Slice& box, const Shape& global_shape) {
  if (box.offsets.size() != global_shape.size() || box.shape.size() != global_shape.size()) {
    invalid("the slice with offsets {} and shape {} does not have the {} dims of the shape {}",
            format_shape(box.offsets), format_shape(box.shape), global_shape.size(),
            format_shape(global_shape));
  }
  Selection selection;
  selection.runs.resize(global_shape.size());
  for (std::size_t dim = 0; dim < global_shape.size(); ++dim) {
    const std::int64_t offset = box.offsets[dim];
    const std::int64_t size = box.shape[dim];
    if (offset < 0 || size < 0 || size > global_shape[dim] - offset) {
      invalid("the slice with offsets {} and shape {} is out of range in dim {} of the shape {}",
              format_shape(box.offsets), format_shape(box.shape), dim, format_shape(global_shape));
    }
    if (size > 0) selection.runs[dim] = {{offset, offset + size}};
  }
  return selection;
}

Selection resolve(const Whole& /*whole*/, const Shape& global_shape) {
  return resolve(Slice{Shape(global_shape.size()), global_shape}, global_shape);
}

Selection resolve(const MeshSlice& slice, const Shape& global_shape) {
  return {.runs = mesh_runs(slice, global_shape)};
}

Selection resolve(const FlatSlice& slice, const Shape& /*global_shape*/) {
  return {.flat = Run{slice.start, slice.stop}};
}

void validate_runs(std::span<const Run> runs, std::size_t dim, const Shape& global_shape) {
  std::int64_t previous_stop = -1;
  for (const Run& run : runs) {
    if (run.start < 0 || run.stop > global_shape[dim]) {
      invalid("the run {}:{} is out of range in dim {} of the shape {}", run.start, run.stop, dim,
              format_shape(global_shape));
    }
    if (run.start <= previous_stop || run.stop <= run.start) {
      invalid("the run {}:{} in dim {} is empty, or does not lie past the one before it", run.start,
              run.stop, dim);
    }
    previous_stop = run.stop;
  }
}

std::string format_runs(std::span<const Run> runs) {
  if (runs.empty()) return "0:0";
  const auto format = [](const Run& run) { return fmt::format("{}:{}", run.start, run.stop); };
  if (runs.size() > kRunsShown) {
    return fmt::format("{}+{}+...+{} ({} runs)", format(runs[0]), format(runs[1]),
                       format(runs.back()), runs.size());
  }
  std::vector<std::string> texts;
  for (const Run& run : runs) texts.push_back(format(run));
  return join(texts, "+");
}

}  // namespace

Selection select(const AnySlice& slice, const Shape& global_shape) {
  count_elements(global_shape);  // Refuses a malformed shape before any arithmetic on it.
  Selection selection =
      std::visit([&](const auto& kind) { return resolve(kind, global_shape); }, slice);
  validate(selection, global_shape);
  return selection;
}

void validate(const Selection& selection, const Shape& global_shape) {
  const std::int64_t elements = count_elements(global_shape);
  if (selection.flat) {
    const auto [start, stop] = *selection.flat;
    if (!selection.runs.empty()) invalid("a selection has both runs and a flat range");
    if (start < 0 || stop < start || stop > elements) {
      invalid("the flat slice {}:{} is out of range for the {} elements of the shape {}", start,
              stop, elements, format_shape(global_shape));
    }
    return;
  }
  if (selection.runs.size() != global_shape.size()) {
    invalid("a selection of {} dims does not fit the shape {}", selection.runs.size(),
            format_shape(global_shape));
  }
  std::int64_t boxes = 1;
  for (std::size_t dim = 0; dim < global_shape.size(); ++dim) {
    validate_runs(selection.runs[dim], dim, global_shape);
    boxes *= std::ssize(selection.runs[dim]);  // No more than the elements, so no overflow.
  }
  if (boxes > kMaxBoxesPerShard) {
    fail(ErrorCode::LimitExceeded, "the slice {} has {} boxes; a shard may have {}",
         to_string(selection), boxes, kMaxBoxesPerShard);
  }
}

std::int64_t count_indices(std::span<const Run> runs) {
  std::int64_t count = 0;
  for (const Run& run : runs) count += run.size();
  return count;
}

Shape local_shape(const Selection& selection) {
  if (selection.flat) return {selection.flat->size()};
  Shape shape;
  shape.reserve(selection.runs.size());
  for (const auto& runs : selection.runs) shape.push_back(count_indices(runs));
  return shape;
}

bool is_whole(const Selection& selection, const Shape& global_shape) {
  if (selection.flat) return selection.flat->size() == count_elements(global_shape);
  return std::ranges::equal(selection.runs, global_shape, {}, count_indices);
}

std::string to_string(const Selection& selection) {
  if (selection.flat) {
    return fmt::format("flat[{}:{}]", selection.flat->start, selection.flat->stop);
  }
  std::vector<std::string> dims;
  dims.reserve(selection.runs.size());
  for (const auto& runs : selection.runs) dims.push_back(format_runs(runs));
  return fmt::format("[{}]", join(dims, ", "));
}

}  // namespace layout

Shape local_shape(const AnySlice& slice, const Shape& global_shape) {
  return layout::local_shape(layout::select(slice, global_shape));
}

}  // namespace shardwire
