#include "layout/overlap.hpp"

#include <map>
#include <set>

#include <gtest/gtest.h>

#include "layout/bounded_sum.hpp"
#include "tests/layout/reference.hpp"
#include "tests/support/errors.hpp"

namespace shardwire::layout {
namespace {

using test::Dice;
using test::kHuge;
using Views = std::vector<Footprint>;
using Pair = std::pair<std::size_t, std::size_t>;

Shape bytes_of(const Footprint& view) {
  Shape bytes = test::add_each(test::element_offsets(view.address, view.shape, view.strides),
                               test::element_offsets(0, {view.element_size}, {1}));
  std::ranges::sort(bytes);
  return bytes;
}

std::set<Pair> overlapping_pairs(const Views& views) {
  std::map<std::int64_t, std::set<std::size_t>> users;
  std::set<Pair> pairs;
  for (std::size_t i = 0; i < views.size(); ++i) {
    for (const std::int64_t byte : bytes_of(views[i])) {
      for (const std::size_t other : users[byte]) {
        if (other != i) pairs.emplace(other, i);
      }
      users[byte].insert(i);
    }
  }
  return pairs;
}

Footprint arbitrary_view(Dice& dice) {
  const std::int64_t rank = dice.between(0, 4);
  return {dice.between(0, 200), dice.pick({1, 1, 2, 4}),
          dice.shape(rank, dice.one_in(20) ? 0 : 1, 4), dice.shape(rank, -50, 50)};
}

/// A block of a matrix with rows of 24 bytes. It may run over a row's end.
Footprint block_view(Dice& dice) {
  return {dice.between(0, 120),
          dice.between(1, 2),
          {dice.between(1, 6), dice.between(1, 3)},
          {24 * dice.pick({1, 1, 2, -1}), dice.pick({2, 2, 6})}};
}

TEST(Overlap, WithinAViewAgreesWithTheBytes) {
  std::map<bool, int> outcomes;
  for (int seed = 0; seed < 5000; ++seed) {
    Dice dice(seed);
    const Footprint view = arbitrary_view(dice);
    const Shape bytes = bytes_of(view);
    const bool expected = std::ranges::adjacent_find(bytes) != bytes.end();
    ASSERT_EQ(overlaps_itself(view), expected) << "seed " << seed;
    ++outcomes[expected];
  }
  EXPECT_GT(std::min(outcomes[true], outcomes[false]), 500);
}

TEST(Overlap, BetweenViewsAgreesWithTheBytes) {
  std::map<bool, int> outcomes;
  for (int seed = 0; seed < 5000; ++seed) {
    Dice dice(seed);
    Views views(dice.between(0, 6));
    for (Footprint& view : views) view = seed % 2 == 0 ? arbitrary_view(dice) : block_view(dice);
    const std::set<Pair> expected = overlapping_pairs(views);
    const auto found = find_overlap(views);
    ASSERT_TRUE(found ? expected.contains(*found) : expected.empty()) << "seed " << seed;
    ++outcomes[found.has_value()];
  }
  EXPECT_GT(std::min(outcomes[true], outcomes[false]), 500);
}

TEST(Overlap, NeverWalksTheElementsOfOrdinaryViews) {
  EXPECT_FALSE(overlaps_itself({0, 4, {1024, kHuge}, {4, -4096}}));
  EXPECT_FALSE(overlaps_itself({0, 4, {1, kHuge}, {0, 4}}));
  EXPECT_TRUE(overlaps_itself({0, 4, {2, kHuge}, {0, 4}}));
  EXPECT_TRUE(overlaps_itself({0, 4, {kHuge, 1025}, {4096, 4}}));

  const Footprint every_fourth{0, 2, {kHuge}, {8}};
  EXPECT_FALSE(find_overlap(Views{every_fourth, {2, 2, {kHuge}, {12}}}));
  EXPECT_TRUE(find_overlap(Views{every_fourth, {4, 2, {kHuge}, {12}}}));
  EXPECT_TRUE(find_overlap(Views{every_fourth, every_fourth}));
}

// Comparing each view with each other one would take minutes here.
TEST(Overlap, SortsOutVeryManyViews) {
  constexpr std::int64_t kCount = 20000;
  constexpr std::int64_t kRow = kCount * 64;
  Views apart;
  Views column_blocks;
  for (std::int64_t i = 0; i < kCount; ++i) {
    const std::int64_t address = 4096 + (i * 7919 % kCount * 64);
    apart.push_back({address, 4, {4, 4}, {16, 4}});
    column_blocks.push_back(i % 2 == 0 ? Footprint{address, 4, {1 << 30, 16}, {kRow, 4}}
                                       : Footprint{address, 4, {16, 1 << 30}, {4, kRow}});
  }
  for (Views* views : {&apart, &column_blocks}) {
    EXPECT_FALSE(find_overlap(*views));
    views->push_back({(*views)[777].address + 63, 1, {}, {}});
    EXPECT_EQ(find_overlap(*views), Pair(777, kCount));
  }
}

TEST(Overlap, RefusesWhatItCannotJudge) {
  EXPECT_TRUE(test::fails_with(ErrorCode::InvalidArgument, {"overflows"},
                               [] { overlaps_itself({0, 4, {kHuge}, {kHuge}}); }));
  EXPECT_TRUE(test::fails_with(ErrorCode::InvalidArgument, {"strides [4]", "shape [2, 2]"},
                               [] { overlaps_itself({0, 4, {2, 2}, {4}}); }));
}

TEST(Overlap, GivesUpOnAHopelessSearch) {
  Dice dice(0);
  std::vector<Term> terms(40);
  for (Term& term : terms) term = {kHuge + dice.between(0, 1000000), 1};
  // The target lies between the sums of 20 and of 21 terms, which the search cannot see.
  EXPECT_TRUE(test::fails_with(ErrorCode::LimitExceeded, {"too irregular"},
                               [&] { can_sum_to(terms, kHuge * 41 / 2); }));
}

}  // namespace
}  // namespace shardwire::layout
