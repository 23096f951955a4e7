#include "engine/quantize/block_layout.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <string_view>
#include <utility>

#include "core/checked.hpp"
#include "core/tensor/tensor.hpp"

namespace shardwire::engine {
namespace {

using layout::Interval;
using Held = BlockLayout::Held;

constexpr std::int64_t kScaleBytes = sizeof(float);

Interval blocks_starting_in(const Interval& indices, std::int64_t block) {
  return {divide_up(indices.start, block), divide_up(indices.stop, block)};
}

/// The number of blocks that start before this element of the flattened weight.
std::int64_t blocks_before(std::int64_t element, const Shape& shape, const BlockShape& block) {
  if (element == 0) return 0;  // The weight may be empty.
  const std::int64_t rows = shape.end()[-2];
  const std::int64_t columns = shape.back();
  const std::int64_t row = element / columns % rows;
  const std::int64_t above =
      (element / columns / rows * divide_up(rows, block[0])) + divide_up(row, block[0]);
  const std::int64_t beside = row % block[0] == 0 ? divide_up(element % columns, block[1]) : 0;
  return (above * divide_up(columns, block[1])) + beside;
}

/// A flat range is part of a row, whole rows of each matrix, and part of another row.
void add_flat(const BlockLayout::Shard& shard, const Interval& range, const BlockShape& block,
              std::vector<Held>& held) {
  const std::int64_t rows = shard.shape.end()[-2];
  const std::int64_t columns = shard.shape.back();
  const std::int64_t stride = shard.strides.front();
  const std::int64_t first_scale = blocks_before(range.start, shard.shape, block);
  for (std::int64_t at = range.start; at < range.stop;) {
    const std::int64_t row = at / columns % rows;
    const std::int64_t width = std::min(columns - (at % columns), range.stop - at);
    const std::int64_t height =
        width < columns ? 1 : std::min(rows - row, (range.stop - at) / columns);
    const std::int64_t scale = blocks_before(at, shard.shape, block) - first_scale;
    held.push_back({.matrix = at / columns / rows,
                    .rectangle = {.rows = {row, height, rows, block[0]},
                                  .columns = {at % columns, width, columns, block[1]},
                                  .values = static_cast<std::uint64_t>((at - range.start) * stride),
                                  .row_stride = columns * stride,
                                  .column_stride = stride,
                                  .codes = static_cast<std::uint64_t>(at - range.start),
                                  .code_stride = columns,
                                  .scales = static_cast<std::uint64_t>(scale * kScaleBytes),
                                  .scale_stride = divide_up(columns, block[1]) * kScaleBytes}});
    at += height * width;
  }
}

/// Joins the intervals of one dim to the rectangles that the dims before it have made.
class BoxCutter {
 public:
  BoxCutter(const BlockLayout::Shard& shard, const BlockShape& block, std::vector<Held>& held)
      : shard_(shard),
        block_(block),
        held_(held),
        code_strides_(dense_strides(layout::local_shape(shard.selection))),
        scale_strides_(
            dense_strides(layout::local_shape(scale_selection(shard.selection, shard.shape, block)),
                          kScaleBytes)) {}

  // NOLINTNEXTLINE(misc-no-recursion): once for each dim.
  void cut(std::size_t dim, Held next) const {
    const std::size_t rank = shard_.shape.size();
    if (dim == rank) {
      next.rectangle.row_stride = shard_.strides[rank - 2];
      next.rectangle.column_stride = shard_.strides[rank - 1];
      next.rectangle.code_stride = code_strides_[rank - 2];
      next.rectangle.scale_stride = scale_strides_[rank - 2];
      held_.push_back(next);
      return;
    }
    const std::int64_t first_matrix = next.matrix * shard_.shape[dim];
    for (const Interval& interval : shard_.selection.intervals[dim]) {
      if (dim + 2 >= rank) {
        const std::int64_t block = block_.at(dim + 2 - rank);
        fp8::Axis& axis = dim + 2 == rank ? next.rectangle.rows : next.rectangle.columns;
        axis = {interval.start, interval.size(), shard_.shape[dim], block};
        cut(dim + 1, next);
        advance(next.rectangle, dim, interval.size(), blocks_starting_in(interval, block).size());
        continue;
      }
      for (std::int64_t index = interval.start; index < interval.stop; ++index) {
        next.matrix = first_matrix + index;
        cut(dim + 1, next);
        advance(next.rectangle, dim, 1, 1);
      }
    }
  }

 private:
  void advance(fp8::Rectangle& rectangle, std::size_t dim, std::int64_t values,
               std::int64_t scales) const {
    rectangle.values += values * shard_.strides[dim];
    rectangle.codes += values * code_strides_[dim];
    rectangle.scales += scales * scale_strides_[dim];
  }

  const BlockLayout::Shard& shard_;
  const BlockShape& block_;
  std::vector<Held>& held_;
  Shape code_strides_;
  Shape scale_strides_;
};

bool intersect(const fp8::Axis& left, const fp8::Axis& right) {
  return left.start < right.start + right.size && right.start < left.start + left.size;
}

void check_apart(BlockLayout::Key& key) {
  std::ranges::stable_sort(key.held, {}, [](const Held& held) {
    return std::pair(held.matrix, held.rectangle.rows.start);
  });
  for (auto one = key.held.begin(); one != key.held.end(); ++one) {
    for (auto other = one + 1; other != key.held.end() && other->matrix == one->matrix &&
                               intersect(one->rectangle.rows, other->rectangle.rows);
         ++other) {
      if (intersect(one->rectangle.columns, other->rectangle.columns)) {
        invalid("cannot quantise '{}': two of this rank's parts of it overlap", key.name);
      }
    }
  }
}

std::int64_t block_size(const fp8::Axis& axis, const fp8::Span& span) {
  return std::min(axis.block, axis.total - ((axis.start + span.start) / axis.block * axis.block));
}

void sort_uniquely(std::vector<std::int64_t>& numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
}

/// Pieces of several rectangles may add up to a block, which then needs nothing of other ranks.
void find_straddling_blocks(BlockLayout::Key& key) {
  struct Fragment {
    std::pair<std::int64_t, std::int64_t> block;
    std::int64_t size = 0;
    std::int64_t block_size = 0;
    bool has_all_rows = false;
  };
  std::vector<Fragment> fragments;
  for (const Held& held : key.held) {
    if (held.rectangle.is_whole()) continue;
    BlockLayout::visit_pieces(held, [&](const BlockLayout::PieceInGrid& piece) {
      if (piece.is_whole()) return;
      fragments.push_back({{piece.row, piece.column},
                           piece.rows.size * piece.columns.size,
                           block_size(held.rectangle.rows, piece.rows) *
                               block_size(held.rectangle.columns, piece.columns),
                           piece.rows.is_whole()});
    });
  }
  std::ranges::sort(fragments, {}, &Fragment::block);
  for (auto first = fragments.begin(), last = first; first != fragments.end(); first = last) {
    std::int64_t size = 0;
    for (; last != fragments.end() && last->block == first->block; ++last) size += last->size;
    if (size == first->block_size) continue;
    if (first->has_all_rows) {
      key.straddling_columns.push_back(first->block.second);
    } else {
      key.straddling_rows.push_back(first->block.first);
    }
  }
  sort_uniquely(key.straddling_rows);
  sort_uniquely(key.straddling_columns);
  key.straddling_rows.shrink_to_fit();
  key.straddling_columns.shrink_to_fit();
}

}  // namespace

Shape scale_shape(const Shape& shape, const BlockShape& block) {
  Shape scales = shape;
  scales.end()[-2] = divide_up(shape.end()[-2], block[0]);
  scales.back() = divide_up(shape.back(), block[1]);
  return scales;
}

layout::Selection scale_selection(const layout::Selection& selection, const Shape& shape,
                                  const BlockShape& block) {
  if (selection.flat) {
    return {.flat = Interval{blocks_before(selection.flat->start, shape, block),
                             blocks_before(selection.flat->stop, shape, block)}};
  }
  layout::Selection scales = selection;
  for (std::size_t axis = 0; axis < block.size(); ++axis) {
    const std::size_t dim = shape.size() - 2 + axis;
    std::vector<Interval>& joined = scales.intervals[dim];
    joined.clear();
    for (const Interval& interval : selection.intervals[dim]) {
      const Interval blocks = blocks_starting_in(interval, block.at(axis));
      if (!joined.empty() && joined.back().stop == blocks.start) {
        joined.back().stop = blocks.stop;
      } else if (blocks.size() > 0) {
        joined.push_back(blocks);
      }
    }
  }
  return scales;
}

BlockLayout::BlockLayout(std::vector<Shard> shards, const BlockShape& block)
    : shards_(std::move(shards)) {
  std::map<std::string_view, Key> by_name;
  for (std::size_t i = 0; i < shards_.size(); ++i) {
    const Shard& shard = shards_[i];
    Key& key = by_name[shard.key];
    const Shape grid = scale_shape(shard.shape, block);
    key.name = shard.key;
    key.shape = shard.shape;
    key.grid_rows = count_elements({grid.begin(), grid.end() - 1});
    key.grid_columns = grid.back();
    if (layout::count_selected(shard.selection) == 0) continue;
    const std::size_t first = key.held.size();
    if (shard.selection.flat) {
      add_flat(shard, *shard.selection.flat, block, key.held);
    } else {
      BoxCutter(shard, block, key.held).cut(0, {});
    }
    for (Held& held : std::span(key.held).subspan(first)) {
      held.shard = i;
      held.rectangle.dtype = shard.dtype;
    }
  }
  for (auto& [name, key] : by_name) {
    check_apart(key);
    for (Held& held : key.held) {
      held.rectangle.first_piece = std::exchange(pieces_, pieces_ + held.rectangle.pieces());
    }
    find_straddling_blocks(key);
    keys_.push_back(std::move(key));
  }
}

const BlockLayout::Key* BlockLayout::find_straddling() const {
  const auto found = std::ranges::find_if(keys_, &Key::straddles);
  return found == keys_.end() ? nullptr : &*found;
}

}  // namespace shardwire::engine
