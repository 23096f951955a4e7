#include "layout/selection.hpp"

#include <algorithm>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "layout/mesh.hpp"

namespace shardwire {
namespace layout {
namespace {

constexpr std::size_t kIntervalsShown = 4;

Selection resolve(const Slice& box, const Shape& global_shape) {
  if (box.offsets.size() != global_shape.size() || box.shape.size() != global_shape.size()) {
    invalid("the slice with offsets {} and shape {} does not have the {} dims of the shape {}",
            format_shape(box.offsets), format_shape(box.shape), global_shape.size(),
            format_shape(global_shape));
  }
  Selection selection;
  selection.intervals.resize(global_shape.size());
  for (std::size_t dim = 0; dim < global_shape.size(); ++dim) {
    const std::int64_t offset = box.offsets[dim];
    const std::int64_t size = box.shape[dim];
    if (offset < 0 || size < 0 || size > global_shape[dim] - offset) {
      invalid("the slice with offsets {} and shape {} is out of range in dim {} of the shape {}",
              format_shape(box.offsets), format_shape(box.shape), dim, format_shape(global_shape));
    }
    if (size > 0) selection.intervals[dim] = {{offset, offset + size}};
  }
  return selection;
}

Selection resolve(const Whole& /*whole*/, const Shape& global_shape) {
  return resolve(Slice{Shape(global_shape.size()), global_shape}, global_shape);
}

Selection resolve(const MeshSlice& slice, const Shape& global_shape) {
  return {.intervals = mesh_intervals(slice, global_shape)};
}

Selection resolve(const FlatSlice& slice, const Shape& /*global_shape*/) {
  return {.flat = Interval{slice.start, slice.stop}};
}

void validate_intervals(std::span<const Interval> intervals, std::size_t dim,
                        const Shape& global_shape) {
  std::int64_t previous_stop = -1;
  for (const Interval& interval : intervals) {
    if (interval.start < 0 || interval.stop > global_shape[dim]) {
      invalid("the run {}:{} is out of range in dim {} of the shape {}", interval.start,
              interval.stop, dim, format_shape(global_shape));
    }
    if (interval.start <= previous_stop || interval.stop <= interval.start) {
      invalid("the run {}:{} in dim {} is empty, or does not lie past the one before it",
              interval.start, interval.stop, dim);
    }
    previous_stop = interval.stop;
  }
}

std::string format_intervals(std::span<const Interval> intervals) {
  if (intervals.empty()) return "0:0";
  const auto format = [](const Interval& interval) {
    return fmt::format("{}:{}", interval.start, interval.stop);
  };
  if (intervals.size() > kIntervalsShown) {
    return fmt::format("{}+{}+...+{} ({} runs)", format(intervals[0]), format(intervals[1]),
                       format(intervals.back()), intervals.size());
  }
  return fmt::to_string(fmt::join(std::views::transform(intervals, format), "+"));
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
    if (!selection.intervals.empty()) invalid("a selection has both runs and a flat range");
    if (start < 0 || stop < start || stop > elements) {
      invalid("the flat slice {}:{} is out of range for the {} elements of the shape {}", start,
              stop, elements, format_shape(global_shape));
    }
    return;
  }
  if (selection.intervals.size() != global_shape.size()) {
    invalid("a selection of {} dims does not fit the shape {}", selection.intervals.size(),
            format_shape(global_shape));
  }
  std::int64_t boxes = 1;
  for (std::size_t dim = 0; dim < global_shape.size(); ++dim) {
    validate_intervals(selection.intervals[dim], dim, global_shape);
    boxes *= std::ssize(selection.intervals[dim]);  // No more than the elements, so no overflow.
  }
  if (boxes > kMaxBoxesPerShard) {
    fail(ErrorCode::LimitExceeded, "the slice {} has {} boxes; a shard may have {}",
         to_string(selection), boxes, kMaxBoxesPerShard);
  }
}

std::int64_t count_indices(std::span<const Interval> intervals) {
  std::int64_t count = 0;
  for (const Interval& interval : intervals) count += interval.size();
  return count;
}

std::int64_t count_selected(const Selection& selection) {
  if (selection.flat) return selection.flat->size();
  if (std::ranges::any_of(selection.intervals, std::ranges::empty)) return 0;
  std::int64_t count = 1;
  for (const auto& intervals : selection.intervals) count *= count_indices(intervals);
  return count;
}

Interval flat_bounds(const Selection& selection, const Shape& global_shape) {
  if (selection.flat) return *selection.flat;
  std::int64_t first = 0;
  std::int64_t last = 0;
  for (std::size_t dim = 0; dim < global_shape.size(); ++dim) {
    first = (first * global_shape[dim]) + selection.intervals[dim].front().start;
    last = (last * global_shape[dim]) + selection.intervals[dim].back().stop - 1;
  }
  return {first, last + 1};
}

Shape local_shape(const Selection& selection) {
  if (selection.flat) return {selection.flat->size()};
  Shape shape;
  shape.reserve(selection.intervals.size());
  for (const auto& intervals : selection.intervals) shape.push_back(count_indices(intervals));
  return shape;
}

std::string to_string(const Selection& selection) {
  if (selection.flat) {
    return fmt::format("flat[{}:{}]", selection.flat->start, selection.flat->stop);
  }
  return fmt::format("[{}]",
                     fmt::join(std::views::transform(selection.intervals, format_intervals), ", "));
}

}  // namespace layout

Shape local_shape(const AnySlice& slice, const Shape& global_shape) {
  return layout::local_shape(layout::select(slice, global_shape));
}

}  // namespace shardwire
