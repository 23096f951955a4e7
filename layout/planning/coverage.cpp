#include "layout/planning/coverage.hpp"

#include <algorithm>
#include <compare>
#include <utility>

#include <fmt/core.h>

#include "core/text.hpp"
#include "layout/planning/tiling.hpp"

namespace shardwire::layout {
namespace {

constexpr std::size_t kGapsShown = 4;

std::strong_ordering compare_apart_from(std::size_t skipped, const Slice& left,
                                        const Slice& right) {
  for (std::size_t dim = 0; dim < left.shape.size(); ++dim) {
    const auto order = std::pair(left.offsets[dim], left.shape[dim]) <=>
                       std::pair(right.offsets[dim], right.shape[dim]);
    if (dim != skipped && std::is_neq(order)) return order;
  }
  return std::strong_ordering::equal;
}

std::vector<Slice> join_along(std::size_t dim, std::vector<Slice> boxes) {
  std::ranges::sort(boxes, [&](const Slice& left, const Slice& right) {
    const auto order = compare_apart_from(dim, left, right);
    return std::is_eq(order) ? left.offsets[dim] < right.offsets[dim] : std::is_lt(order);
  });
  std::vector<Slice> joined;
  for (Slice& box : boxes) {
    if (!joined.empty() && std::is_eq(compare_apart_from(dim, joined.back(), box)) &&
        joined.back().offsets[dim] + joined.back().shape[dim] == box.offsets[dim]) {
      joined.back().shape[dim] += box.shape[dim];
    } else {
      joined.push_back(std::move(box));
    }
  }
  return joined;
}

std::string describe_gap(const Slice& gap, const Shape& global_shape) {
  if (global_shape.empty()) return "the only element";
  std::string box = to_string(select(gap, global_shape));
  if (!std::equal(gap.shape.begin() + 1, gap.shape.end(), global_shape.begin() + 1)) return box;
  const std::int64_t first = gap.offsets[0];
  if (gap.shape[0] == 1) return fmt::format("row {} ({})", first, box);
  return fmt::format("rows {}-{} ({})", first, first + gap.shape[0] - 1, box);
}

}  // namespace

std::vector<Slice> find_gaps(const Shape& global_shape, std::span<const Selection* const> shards) {
  std::vector<Holding> holdings;
  holdings.reserve(shards.size());
  for (const Selection* shard : shards) holdings.push_back({shard});
  std::vector<Slice> gaps;
  tile(global_shape, select(Whole{}, global_shape), holdings,
       [&](Box box, std::span<const std::size_t> holders) {
         if (holders.empty()) gaps.push_back(to_slice(box));
       });
  return join_neighbours(std::move(gaps));
}

std::vector<Slice> join_neighbours(std::vector<Slice> boxes) {
  if (boxes.size() < 2) return boxes;
  for (std::size_t dim = boxes[0].shape.size(); dim-- > 0;) {
    boxes = join_along(dim, std::move(boxes));
  }
  std::ranges::sort(boxes, {}, &Slice::offsets);
  return boxes;
}

std::string describe_gaps(const std::vector<Slice>& gaps, const Shape& global_shape) {
  std::vector<std::string> texts(gaps.size());
  for (std::size_t i = 0; i < std::min(gaps.size(), kGapsShown); ++i) {
    texts[i] = describe_gap(gaps[i], global_shape);
  }
  return join(texts, ", ", kGapsShown);
}

}  // namespace shardwire::layout
