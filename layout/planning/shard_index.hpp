#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "layout/selection.hpp"

namespace shardwire::layout {

/// Finds the shards of a tensor that a slice may touch, without looking at all of them.
class ShardIndex {
 public:
  ShardIndex() = default;
  ShardIndex(Shape global_shape, std::span<const Selection* const> shards);

  /// In order, the numbers of all shards that share an element with `wanted`, and perhaps others.
  [[nodiscard]] std::vector<std::size_t> near(const Selection& wanted) const;

 private:
  /// An interval tree that lies in the order of its starts, with each root amid its subtree.
  struct Node {
    Interval bounds;
    std::size_t shard = 0;
    std::int64_t last_stop = 0;  ///< In its subtree.
  };

  [[nodiscard]] Interval bounds_in(std::size_t dim, const Selection& selection) const;
  static std::int64_t link(std::span<Node> nodes);
  static void search(std::span<const Node> nodes, Interval wanted, std::vector<std::size_t>& found);

  Shape shape_;
  std::size_t dim_ = 0;  ///< The one that tells most shards apart. 0 counts in elements.
  std::vector<Node> nodes_;
};

}  // namespace shardwire::layout
