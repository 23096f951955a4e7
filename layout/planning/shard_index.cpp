#include "layout/planning/shard_index.hpp"

#include <algorithm>
#include <utility>

namespace shardwire::layout {

ShardIndex::ShardIndex(Shape global_shape, std::span<const Selection* const> shards)
    : shape_(std::move(global_shape)) {
  std::size_t least_crowding = SIZE_MAX;
  for (std::size_t dim = 0; dim < std::max<std::size_t>(shape_.size(), 1); ++dim) {
    std::vector<Node> nodes;
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      if (count_selected(*shards[shard]) > 0)
        nodes.push_back({bounds_in(dim, *shards[shard]), shard});
    }
    std::ranges::sort(nodes, {}, &Node::bounds);
    std::size_t crowding = 0;
    for (std::size_t i = 1; i < nodes.size(); ++i) {
      if (nodes[i].bounds.start < nodes[i - 1].bounds.stop) ++crowding;
    }
    if (crowding >= least_crowding) continue;
    least_crowding = crowding;
    dim_ = dim;
    nodes_ = std::move(nodes);
    if (crowding == 0) break;
  }
  link(nodes_);
}

Interval ShardIndex::bounds_in(std::size_t dim, const Selection& selection) const {
  if (dim == 0) return flat_bounds(selection, shape_);
  if (selection.flat) return {0, shape_[dim]};
  return {selection.intervals[dim].front().start, selection.intervals[dim].back().stop};
}

std::int64_t ShardIndex::link(std::span<Node> nodes) {
  if (nodes.empty()) return 0;
  const std::size_t root = nodes.size() / 2;
  return nodes[root].last_stop = std::max(
             {nodes[root].bounds.stop, link(nodes.first(root)), link(nodes.subspan(root + 1))});
}

void ShardIndex::search(std::span<const Node> nodes, Interval wanted,
                        std::vector<std::size_t>& found) {
  const std::size_t root = nodes.size() / 2;
  if (nodes.empty() || nodes[root].last_stop <= wanted.start) return;
  search(nodes.first(root), wanted, found);
  if (nodes[root].bounds.start >= wanted.stop) return;
  if (nodes[root].bounds.stop > wanted.start) found.push_back(nodes[root].shard);
  search(nodes.subspan(root + 1), wanted, found);
}

std::vector<std::size_t> ShardIndex::near(const Selection& wanted) const {
  std::vector<std::size_t> found;
  if (nodes_.empty() || count_selected(wanted) == 0) return found;
  search(nodes_, bounds_in(dim_, wanted), found);
  std::ranges::sort(found);
  return found;
}

}  // namespace shardwire::layout
