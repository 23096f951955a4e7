#include "layout/planning/tiling.hpp"

#include <algorithm>
#include <limits>
#include <optional>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace shardwire::layout {
namespace {

/// The intervals that share an index with `range`.
std::span<const Interval> intervals_in(std::span<const Interval> intervals, Interval range) {
  const auto first = std::ranges::upper_bound(intervals, range.start, {}, &Interval::stop);
  return {first,
          std::ranges::lower_bound(first, intervals.end(), range.stop, {}, &Interval::start)};
}

/// Appends the largest box that starts at the front of the flat `range`, and returns its size.
std::int64_t append_leading_box(Interval range, const Shape& shape, std::vector<Interval>& boxes) {
  const std::size_t first = boxes.size();
  boxes.resize(first + shape.size());
  std::int64_t size = 1;
  std::int64_t outer_index = range.start;
  bool whole_so_far = true;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    const std::int64_t index = outer_index % shape[dim];
    outer_index /= shape[dim];
    const std::int64_t count = whole_so_far ? std::min(shape[dim] - index, range.size() / size) : 1;
    boxes[first + dim] = {index, index + count};
    size *= count;
    whole_so_far = whole_so_far && count == shape[dim];
  }
  return size;
}

/// Halves the wanted region, as a k-d tree does, until one holding has all of each part.
class Tiler {
 public:
  Tiler(const Shape& global_shape, const TileVisitor& visit)
      : shape_(global_shape), visit_(visit), region_(global_shape.size()) {}

  void tile(const Selection& wanted, std::span<const Holding> holdings) {
    blocks_.reserve(holdings.size() + 1);
    for (std::size_t i = 0; i < holdings.size(); ++i) add_blocks(holdings[i], i);
    const std::size_t held = blocks_.size();
    add_blocks({&wanted}, 0);
    candidates_.reserve(4 * held);
    points_.reserve(held);

    for (std::size_t i = held; i < blocks_.size(); ++i) {
      wanted_ = &blocks_[i];
      for (std::size_t dim = 0; dim < region_.size(); ++dim) {
        region_[dim] = {intervals(*wanted_, dim).front().start,
                        intervals(*wanted_, dim).back().stop};
      }
      candidates_.clear();
      for (const Block& block : std::span(blocks_).first(held)) {
        if (touches_region(block)) candidates_.push_back(&block);
      }
      cover(0);
    }
  }

 private:
  /// A product of intervals: all of a selection that has intervals, or one box of a flat one.
  struct Block {
    Holding holding;
    std::size_t index;     ///< Of the holding.
    std::size_t flat_box;  ///< Where its box starts in `flat_boxes_`.
  };

  /// The region falls into `below` and `above` in `dim`.
  struct Split {
    std::size_t dim;
    Interval below;
    Interval above;
  };

  using Blocks = std::span<const Block* const>;

  void add_blocks(const Holding& holding, std::size_t index) {
    const Selection& selection = *holding.selection;
    if (selection.flat) {
      validate(selection, shape_);
      for (Interval rest = *selection.flat; rest.size() > 0;) {
        blocks_.push_back({holding, index, flat_boxes_.size()});
        rest.start += append_leading_box(rest, shape_, flat_boxes_);
      }
    } else if (selection.intervals.size() != shape_.size()) {
      invalid("the slice {} does not fit the shape {}", to_string(selection), format_shape(shape_));
    } else if (std::ranges::none_of(selection.intervals, std::ranges::empty)) {
      blocks_.push_back({holding, index, 0});
    }
  }

  [[nodiscard]] std::span<const Interval> intervals(const Block& block, std::size_t dim) const {
    const Selection& selection = *block.holding.selection;
    if (selection.flat) return {&flat_boxes_[block.flat_box + dim], 1};
    return selection.intervals[dim];
  }

  [[nodiscard]] std::span<const Interval> intervals_in_region(const Block& block,
                                                              std::size_t dim) const {
    return intervals_in(intervals(block, dim), region_[dim]);
  }

  [[nodiscard]] bool touches_region(const Block& block) const {
    for (std::size_t dim = 0; dim < region_.size(); ++dim) {
      if (intervals_in_region(block, dim).empty()) return false;
    }
    return true;
  }

  /// The middle one of a candidate's edges inside the region. None if it spans the dim.
  [[nodiscard]] std::optional<std::int64_t> inner_edge(const Block& block, std::size_t dim) const {
    const auto inside = intervals_in_region(block, dim);
    const Interval& middle = inside[inside.size() / 2];
    if (middle.start > region_[dim].start) return middle.start;
    if (middle.stop < region_[dim].stop) return middle.stop;
    return std::nullopt;
  }

  [[nodiscard]] bool holds_region(const Block& block) const {
    for (std::size_t dim = 0; dim < region_.size(); ++dim) {
      if (inner_edge(block, dim)) return false;
    }
    return true;
  }

  /// None once the region is a single box of the wanted selection.
  [[nodiscard]] std::optional<Split> split_between_wanted_intervals() const {
    for (std::size_t dim = 0; dim < region_.size(); ++dim) {
      const auto inside = intervals_in_region(*wanted_, dim);
      const std::size_t half = inside.size() / 2;
      if (half == 0) continue;
      return Split{dim,
                   {region_[dim].start, inside[half - 1].stop},
                   {inside[half].start, region_[dim].stop}};
    }
    return std::nullopt;
  }

  /// Prefers a cut that goes through no block, since that keeps the boxes large. Failing that it
  /// takes the outermost dim, which keeps the rows long.
  std::optional<Split> split_between(Blocks blocks) {
    std::optional<Split> outermost;
    for (std::size_t dim = 0; dim < region_.size(); ++dim) {
      points_.clear();
      for (const Block* block : blocks) {
        if (const auto edge = inner_edge(*block, dim)) points_.push_back(*edge);
      }
      if (points_.empty()) continue;
      const auto median = points_.begin() + (std::ssize(points_) / 2);
      std::ranges::nth_element(points_, median);
      const std::int64_t at = *median;
      const Split split{dim, {region_[dim].start, at}, {at, region_[dim].stop}};
      const auto is_cut = [&](const Block* block) {
        // Only an interval with start < at < stop counts as sharing an index with this empty range.
        return !intervals_in(intervals(*block, dim), {at, at}).empty();
      };
      if (std::ranges::none_of(blocks, is_cut)) return split;
      if (!outermost) outermost = split;
    }
    return outermost;
  }

  /// Moves the nearest of the candidates to their front.
  Blocks nearest(std::size_t first) {
    const auto blocks = std::span(candidates_).subspan(first);
    int least = std::numeric_limits<int>::max();
    for (const Block* block : blocks) least = std::min(least, block->holding.distance);
    const auto farther = std::ranges::partition(
        blocks, [&](const Block* block) { return block->holding.distance == least; });
    return {blocks.begin(), farther.begin()};
  }

  /// `candidates_` from `first` on are the blocks that touch the region.
  void cover(std::size_t first) {
    std::optional<Split> split = split_between_wanted_intervals();
    if (!split) {
      const Blocks blocks = nearest(first);
      holders_.clear();
      for (const Block* block : blocks) {
        if (holds_region(*block)) holders_.push_back(block->index);
      }
      if (holders_.empty()) split = split_between(blocks);
    }
    if (!split) {
      visit_(region_, holders_);
      return;
    }

    const Interval whole = region_[split->dim];
    const std::size_t last = candidates_.size();
    for (const Interval half : {split->below, split->above}) {
      region_[split->dim] = half;
      for (std::size_t i = first; i < last; ++i) {
        const Block* block = candidates_[i];
        if (!intervals_in_region(*block, split->dim).empty()) candidates_.push_back(block);
      }
      cover(last);
      candidates_.resize(last);
    }
    region_[split->dim] = whole;
  }

  const Shape& shape_;
  const TileVisitor& visit_;
  std::vector<Interval> region_;
  std::vector<Block> blocks_;
  std::vector<Interval> flat_boxes_;
  const Block* wanted_ = nullptr;
  std::vector<const Block*> candidates_;  ///< A stack, with a section for each level of `cover`.
  std::vector<std::int64_t> points_;
  std::vector<std::size_t> holders_;
};

}  // namespace

void tile(const Shape& global_shape, const Selection& wanted, std::span<const Holding> holdings,
          const TileVisitor& visit) {
  validate(wanted, global_shape);
  Tiler(global_shape, visit).tile(wanted, holdings);
}

Slice to_slice(Box box) {
  Slice slice;
  for (const Interval& interval : box) {
    slice.offsets.push_back(interval.start);
    slice.shape.push_back(interval.size());
  }
  return slice;
}

}  // namespace shardwire::layout
