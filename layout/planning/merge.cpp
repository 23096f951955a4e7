#include "layout/planning/merge.hpp"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "core/checked.hpp"
#include "layout/copies.hpp"

namespace shardwire::layout {
namespace {

using Loop = StridedCopy::Loop;
using Copies = std::span<PlannedCopy>;

bool same_shape(const PlannedCopy& left, const PlannedCopy& right) {
  return left.source == right.source && left.copy.run_length == right.copy.run_length &&
         left.copy.loops == right.copy.loops;
}

bool by_place(const PlannedCopy& left, const PlannedCopy& right) {
  return std::tie(left.source, left.copy.destination_offset) <
         std::tie(right.source, right.copy.destination_offset);
}

bool by_shape_then_place(const PlannedCopy& left, const PlannedCopy& right) {
  if (left.source != right.source || same_shape(left, right)) return by_place(left, right);
  if (left.copy.run_length != right.copy.run_length) {
    return left.copy.run_length < right.copy.run_length;
  }
  const auto fields = [](const Loop& loop) {
    return std::tie(loop.count, loop.source_stride, loop.destination_stride);
  };
  return std::ranges::lexicographical_compare(left.copy.loops, right.copy.loops, {}, fields,
                                              fields);
}

Loop step_between(const PlannedCopy& from, const PlannedCopy& to) {
  const auto difference = [](std::int64_t start, std::int64_t end) {
    return checked_add(end, checked_multiply(start, -1));
  };
  return {1, difference(from.copy.source_offset, to.copy.source_offset),
          difference(from.copy.destination_offset, to.copy.destination_offset)};
}

// These two fold leading copies into the first, and return how many it then stands for.

std::size_t join_ranges(Copies copies) {
  PlannedCopy& first = copies[0];
  std::size_t count = 1;
  for (; count < copies.size(); ++count) {
    const PlannedCopy& next = copies[count];
    const std::int64_t length = first.copy.run_length;
    if (next.source != first.source || !first.copy.loops.empty() || !next.copy.loops.empty() ||
        step_between(first, next) != Loop{1, length, length}) {
      break;
    }
    first.copy.run_length = checked_add(length, next.copy.run_length);
  }
  return count;
}

std::size_t join_evenly_spaced(Copies copies) {
  if (copies.size() < 2 || !same_shape(copies[0], copies[1])) return 1;
  Loop loop = step_between(copies[0], copies[1]);
  std::size_t count = 2;
  while (count < copies.size() && same_shape(copies[0], copies[count]) &&
         step_between(copies[count - 1], copies[count]) == loop) {
    ++count;
  }
  loop.count = static_cast<std::int64_t>(count);
  StridedCopy& copy = copies[0].copy;
  copy.loops.push_back(loop);
  copy = simplify(std::move(copy));
  return count;
}

/// Returns whether any copies were joined.
bool join_all(std::vector<PlannedCopy>& copies, std::size_t (*join)(Copies)) {
  const std::size_t before = copies.size();
  std::size_t kept = 0;
  for (std::size_t next = 0; next < before; ++kept) {
    const std::size_t joined = join(Copies(copies).subspan(next));
    if (kept != next) copies[kept] = std::move(copies[next]);
    next += joined;
  }
  copies.resize(kept);
  return kept < before;
}

}  // namespace

void merge_copies(std::vector<PlannedCopy>& copies) {
  std::ranges::sort(copies, by_place);
  if (std::ranges::adjacent_find(copies, {}, &PlannedCopy::source) == copies.end()) return;
  join_all(copies, join_ranges);
  // Each round finds one more dim of a grid of boxes.
  for (bool joined = true; joined;) {
    std::ranges::sort(copies, by_shape_then_place);
    joined = join_all(copies, join_evenly_spaced);
  }
  copies.shrink_to_fit();
}

}  // namespace shardwire::layout
