#include "layout/planning/shard_index.hpp"

#include <algorithm>
#include <random>

#include <gtest/gtest.h>

#include "layout/planning/tiling.hpp"

namespace shardwire::layout {
namespace {

Selection random_selection(std::mt19937& random, const Shape& shape) {
  const auto below = [&](std::int64_t end) { return static_cast<std::int64_t>(random() % end); };
  if (below(4) == 0) {
    const std::int64_t start = below(shape[0] * shape[1]);
    return select(FlatSlice{start, start + below((shape[0] * shape[1]) - start)}, shape);
  }
  Slice slice;
  for (const std::int64_t size : shape) {
    slice.shape.push_back(below(size + 1 - slice.offsets.emplace_back(below(size))));
  }
  return select(slice, shape);
}

TEST(ShardIndex, MissesNoShardThatOverlaps) {
  std::mt19937 random(1);
  const Shape shape = {9, 7};
  for (int round = 0; round < 300; ++round) {
    std::vector<Selection> shards(1 + (random() % 12));
    std::vector<const Selection*> pointers;
    pointers.reserve(shards.size());
    for (Selection& shard : shards) pointers.push_back(&(shard = random_selection(random, shape)));
    const Selection wanted = random_selection(random, shape);
    const std::vector<std::size_t> near = ShardIndex(shape, pointers).near(wanted);
    for (std::size_t i = 0; i < shards.size(); ++i) {
      const Holding holding{&shards[i]};
      tile(shape, wanted, {&holding, 1}, [&](Box, std::span<const std::size_t> holders) {
        EXPECT_TRUE(holders.empty() || std::ranges::binary_search(near, i)) << round;
      });
    }
  }
}

TEST(ShardIndex, FindsOneOfManyRowsOrColumnsBesideAWholeCopy) {
  const Shape shape = {100, 100};
  for (const std::size_t dim : {0, 1}) {
    std::vector<Selection> shards;
    for (std::int64_t i = 0; i < 100; ++i) {
      shards.push_back(select(Whole{}, shape));
      shards.back().intervals[dim] = {{i, i + 1}};
    }
    shards.push_back(select(Whole{}, shape));
    std::vector<const Selection*> pointers;
    pointers.reserve(shards.size());
    for (const Selection& shard : shards) pointers.push_back(&shard);
    EXPECT_EQ(ShardIndex(shape, pointers).near(shards[42]), (std::vector<std::size_t>{42, 100}));
  }
}

}  // namespace
}  // namespace shardwire::layout
