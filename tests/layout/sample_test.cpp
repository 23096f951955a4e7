#include "layout/sample.hpp"

#include <set>

#include <gtest/gtest.h>

#include "core/tensor/tensor.hpp"
#include "tests/layout/reference.hpp"

namespace shardwire::layout {
namespace {

/// The offsets of the sampled elements, in order.
Shape sampled_offsets(const Shape& shape, const Shape& strides, std::int64_t size) {
  const Sample sample = sample_of(shape, strides, size);
  Shape offsets;
  for (const std::int64_t start : sample.starts) {
    for (std::int64_t i = 0; i < sample.elements; ++i)
      offsets.push_back(start + (i * sample.stride));
  }
  return offsets;
}

Shape shape_to_sample(test::Dice& dice) {
  Shape shape(dice.between(0, 4));
  for (std::int64_t& size : shape) size = dice.between(1, dice.between(0, 1) == 0 ? 3 : 150);
  return shape;
}

TEST(Samples, HoldTheSameElementsWhateverTheStrides) {
  test::Dice dice(12);
  for (int round = 0; round < 2000; ++round) {
    const Shape shape = shape_to_sample(dice);
    const std::int64_t size = std::array{1, 2, 3, 4, 8, 16}.at(dice.between(0, 5));
    std::vector<std::size_t> reversed;
    for (std::size_t dim = shape.size(); dim-- > 0;) reversed.push_back(dim);
    const Shape rows = dense_strides(shape, size);
    const Shape columns = dense_strides(shape, size, reversed);

    Shape expected = sampled_offsets(shape, rows, size);
    ASSERT_EQ(expected.front(), 0);
    ASSERT_EQ(expected.back(), (count_elements(shape) - 1) * size);
    ASSERT_LE(std::ssize(expected) * size, 256 * kWindowBytes);
    for (std::int64_t& offset : expected) {
      ASSERT_LT(offset, count_elements(shape) * size);
      const std::int64_t in_rows = std::exchange(offset, 0);
      for (std::size_t dim = 0; dim < shape.size(); ++dim) {
        offset += in_rows / rows[dim] % shape[dim] * columns[dim];
      }
    }
    ASSERT_EQ(sampled_offsets(shape, columns, size), expected) << round;
  }
}

TEST(Samples, ReachEveryEighthOfALargeMatrix) {
  std::set<std::int64_t> rows;
  std::set<std::int64_t> columns;
  for (const std::int64_t offset : sampled_offsets({4096, 1024}, {2048, 2}, 2)) {
    rows.insert(offset / 2048 / 512);
    columns.insert(offset % 2048 / 256);
  }
  EXPECT_EQ(rows.size(), 8);
  EXPECT_EQ(columns.size(), 8);
}

TEST(Samples, ReachEveryExpertAndBothHalvesOfAFusedOne) {
  for (const std::int64_t experts : {3, 60, 128}) {
    const Shape shape = {experts, 2, 128, 512};
    std::set<std::int64_t> reached;
    std::set<std::int64_t> halves;
    for (const std::int64_t offset : sampled_offsets(shape, dense_strides(shape, 2), 2)) {
      reached.insert(offset / (2L * 2 * 128 * 512));
      halves.insert(offset / (2L * 128 * 512) % 2);
    }
    EXPECT_EQ(reached.size(), experts);
    EXPECT_EQ(halves.size(), 2);
  }
}

TEST(Samples, AThinnedBoxIsASmallValidPartOfIt) {
  test::Dice dice(13);
  for (int round = 0; round < 2000; ++round) {
    Shape shape = shape_to_sample(dice);
    Selection box;
    for (std::int64_t& size : shape) box.intervals.push_back({{5, size += 5}});
    const Selection thin = thinned(box);
    validate(thin, shape);
    for (const auto& runs : thin.intervals) ASSERT_EQ(runs.front().start, 5);
    ASSERT_LE(count_elements(local_shape(thin)), 512);
  }
}

}  // namespace
}  // namespace shardwire::layout
