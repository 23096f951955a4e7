#include "layout/copies.hpp"

#include <limits>

#include <gtest/gtest.h>

#include "layout/host_copy.hpp"
#include "layout/line_copy.hpp"
#include "layout/run_cursor.hpp"
#include "tests/layout/reference.hpp"
#include "tests/support/errors.hpp"

namespace shardwire::layout {
namespace {

using test::Dice;
using test::fails_with;
using test::kHuge;
using test::Moves;
using test::moves_of;
using Memory = std::vector<std::byte>;

constexpr int kSeeds = 500;

/// The source may repeat or interleave; the destination never overlaps itself.
StridedCopy random_copy(Dice& dice, const Shape& counts, std::int64_t run_length) {
  const Shape from = dice.strides(counts, run_length);
  const Shape to = dice.one_in(4) ? from : dice.strides(counts, run_length);
  StridedCopy copy{.run_length = run_length};
  for (std::size_t i = 0; i < counts.size(); ++i) {
    copy.loops.push_back({counts[i], dice.one_in(8) ? dice.pick({0, 3}) : from[i], to[i]});
  }
  copy.source_offset = dice.between(0, 5) - extent(copy, Side::Source).begin;
  copy.destination_offset = dice.between(0, 5) - extent(copy, Side::Destination).begin;
  return copy;
}

StridedCopy random_copy(Dice& dice) {
  const Shape counts = dice.shape(dice.between(0, 4), dice.one_in(10) ? 0 : 1, 4);
  return random_copy(dice, counts, dice.pick({0, 1, 2, 3, 4, 8, 16, 21}));
}

Memory random_memory(Dice& dice, const StridedCopy& copy, Side side) {
  Memory memory(extent(copy, side).end + 3);
  for (std::byte& byte : memory) byte = static_cast<std::byte>(dice.between(0, 255));
  return memory;
}

Moves sorted(Moves moves) {
  std::ranges::sort(moves);
  return moves;
}

void append(Moves& moves, const StridedCopy& copy) {
  for (const auto& move : moves_of(copy)) moves.push_back(move);
}

TEST(Copies, MeasuresAgreeWithTheBytes) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const StridedCopy copy = random_copy(dice);
    const Moves moves = sorted(moves_of(copy));
    ASSERT_EQ(total_bytes(copy), std::ssize(moves));
    ASSERT_EQ(count_runs(copy) * copy.run_length, std::ssize(moves));
    const Extent touched =
        moves.empty() ? Extent{} : Extent{moves.front().first, moves.back().first + 1};
    ASSERT_EQ(extent(copy, Side::Source), touched);
  }
}

TEST(Copies, ContiguousLengthFollowsOneSide) {
  const StridedCopy copy{0, 0, 8, {{2, 1000, 100}, {3, 200, 32}, {1, 7, 7}, {4, 16, 8}}};
  EXPECT_EQ(contiguous_length(copy, Side::Source), 8);
  EXPECT_EQ(contiguous_length(copy, Side::Destination), 96);
}

TEST(Copies, ReversingSwapsTheSidesAndKeepsTheOrder) {
  const StridedCopy copy{1, 200, 8, {{2, 1000, -100}, {3, 16, 8}}};
  EXPECT_EQ(reversed(copy), (StridedCopy{200, 1, 8, {{2, -100, 1000}, {3, 8, 16}}}));
}

TEST(Copies, BoundsAreExact) {
  const StridedCopy copy{20, 0, 4, {{3, -10, 4}}};
  EXPECT_NO_THROW(check_bounds(copy, Side::Source, 24));
  EXPECT_NO_THROW(check_bounds(copy, Side::Destination, 12));
  EXPECT_NO_THROW(check_bounds({0, 0, 4, {{0, 8, 8}}}, Side::Source, 0));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"[0, 12)", "11 bytes of its destination"},
                         [&] { check_bounds(copy, Side::Destination, 11); }));
}

TEST(Copies, RefusesMalformedCopies) {
  using Limits = std::numeric_limits<std::int64_t>;
  const std::vector<std::pair<StridedCopy, const char*>> mistakes = {
      {{97, 0, 4}, "[97, 101)"},
      {{19, 0, 4, {{3, -10, 4}}}, "[-1, 23)"},
      {{0, 0, -4}, "negative run length -4"},
      {{0, 0, 4, {{0, 4, 4}, {-1, 4, 4}}}, "negative loop count -1"},
      {{0, 0, 4, std::vector<StridedCopy::Loop>(kMaxLoops + 1)}, "not 65"},
      {{Limits::max(), 0, 4}, "overflows"},
      {{0, 0, 4, {{kHuge, kHuge, 0}}}, "overflows"},
      {{0, 0, 4, {{kHuge, 0, kHuge}}}, "overflows"},
      {{0, 0, 4, {{kHuge, 0, 0}, {kHuge, 0, 0}}}, "overflows"},
      {{0, 0, 4, {{2, Limits::min(), 4}}}, "overflows"}};
  for (const auto& mistake : mistakes) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {mistake.second},
                           [&] { check_bounds(mistake.first, Side::Source, 100); }));
  }
}

TEST(Copies, SimplifyKeepsEveryMoveAndLeavesNothingToDo) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const StridedCopy copy = random_copy(dice);
    const StridedCopy simple = simplify(copy);
    ASSERT_EQ(sorted(moves_of(simple)), sorted(moves_of(copy)));
    ASSERT_EQ(simplify(simple), simple);
    ASSERT_TRUE(
        std::ranges::is_sorted(simple.loops, std::greater{}, &StridedCopy::Loop::source_stride));
    for (const auto& loop : simple.loops) ASSERT_TRUE(loop.count > 1 && loop.source_stride >= 0);
  }
}

TEST(Copies, ViewsOfOneOrderNeedTheFewestLoops) {
  EXPECT_EQ(copy_between({}, 4, {}, {}), (StridedCopy{0, 0, 4}));
  EXPECT_EQ(copy_between({3, 0}, 4, {4, 4}, {4, 4}), StridedCopy{});
  EXPECT_EQ(copy_between({3, 1, 5}, 4, {4, 9, 12}, {4, 7, 12}), (StridedCopy{0, 0, 60}));
  EXPECT_EQ(copy_between({2, 3, 5}, 4, {120, 40, 4}, {60, 20, 4}),
            (StridedCopy{0, 0, 20, {{6, 40, 20}}}));
  EXPECT_EQ(copy_between({3}, 4, {-4}, {-4}), (StridedCopy{-8, -8, 12}));
  // The two loops that merge are not neighbours.
  EXPECT_EQ(copy_between({2, 2, 2}, 1, {8, 5, 4}, {2, 4, 1}).loops.size(), 2);
}

TEST(Copies, PackedKeepsTheOrderOfTheOtherSide) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const StridedCopy copy = random_copy(dice);
    Moves gather = moves_of(copy);
    Moves scatter = gather;
    for (std::int64_t i = 0; i < std::ssize(gather); ++i) {
      gather[i].second = scatter[i].first = 7 + i;
    }
    ASSERT_EQ(moves_of(packed(copy, Side::Destination, 7)), gather);
    ASSERT_EQ(moves_of(packed(copy, Side::Source, 7)), scatter);
  }
  EXPECT_EQ(packed({5, 9, 8, {{3, 400, 32}, {4, 64, 8}}}, Side::Source, 1),
            (StridedCopy{1, 9, 96}));
}

TEST(RunCursor, AnyMixOfStepsVisitsEachByteInOrder) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const StridedCopy copy = random_copy(dice);
    Moves moves;
    for (RunCursor cursor(copy); !cursor.done();) {
      if (dice.one_in(3)) {
        const std::int64_t bytes = dice.between(1, cursor.length());
        append(moves, {cursor.source_offset(), cursor.destination_offset(), bytes});
        cursor.advance(bytes);
        continue;
      }
      const std::int64_t limit = dice.between(1, dice.pick({4, 40, 400}));
      const StridedCopy piece = cursor.take(limit);
      ASSERT_GE(total_bytes(piece), 1);
      ASSERT_LE(total_bytes(piece), limit);
      append(moves, piece);
    }
    ASSERT_EQ(moves, moves_of(copy));
  }
}

TEST(RunCursor, SpansStayWithinTheirExtentAndDepth) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const StridedCopy copy = simplify(random_copy(dice));
    const std::int64_t limit = dice.between(1, dice.pick({10, 100, 10000}));
    const std::int64_t depth = dice.between(0, 5);
    std::int64_t block = copy.run_length;
    for (std::int64_t i = 1; i <= std::min(depth, std::ssize(copy.loops)); ++i) {
      block *= copy.loops[copy.loops.size() - i].count;
    }
    Moves moves;
    for (RunCursor cursor(copy); !cursor.done();) {
      const StridedCopy piece = cursor.take_span(limit, depth);
      ASSERT_GE(total_bytes(piece), 1);
      ASSERT_LE(extent(piece, Side::Source).size(), limit);
      ASSERT_LE((std::ssize(moves) % block) + total_bytes(piece), block);
      append(moves, piece);
    }
    ASSERT_EQ(moves, moves_of(copy));
  }
}

TEST(RunCursor, PiecesAreAsLargeAsAllowed) {
  const StridedCopy copy{0, 0, 8, {{kHuge, 1000, 32}, {4, 20, 8}}};
  RunCursor cursor(copy);
  EXPECT_EQ(cursor.take(127), (StridedCopy{0, 0, 8, {{3, 1000, 32}, {4, 20, 8}}}));
  EXPECT_EQ(cursor.take_span(67, 2), (StridedCopy{3000, 96, 8, {{3, 20, 8}}}));
  EXPECT_EQ(cursor.take(1000), (StridedCopy{3060, 120, 8}));
  EXPECT_EQ(cursor.take_span(1068, 1), (StridedCopy{4000, 128, 8, {{4, 20, 8}}}));
  EXPECT_EQ(cursor.take_span(1068, 2), (StridedCopy{5000, 160, 8, {{2, 1000, 32}, {4, 20, 8}}}));
  EXPECT_EQ(total_bytes(cursor.take(kHuge * 32)), (kHuge - 7) * 32);
  EXPECT_TRUE(cursor.done());
}

void expect_exact_host_copy(Dice& dice, const StridedCopy& copy) {
  const Memory source = random_memory(dice, copy, Side::Source);
  Memory destination = random_memory(dice, copy, Side::Destination);
  Memory expected = destination;
  const Moves moves = moves_of(copy);
  for (const auto& [from, to] : moves) expected[to] = source[from];

  copy_on_host(copy, source.data(), destination.data(),
               dice.one_in(2) ? Reuse::Soon : Reuse::Later);
  EXPECT_TRUE(destination == expected);
  EXPECT_TRUE(equal_on_host(copy, source.data(), destination.data()));
  if (moves.empty()) return;
  destination[moves[dice.between(0, std::ssize(moves) - 1)].second] ^= std::byte{1};
  EXPECT_FALSE(equal_on_host(copy, source.data(), destination.data()));
}

TEST(HostCopy, StreamsLongRunsAtAnyAlignment) {
  for (int seed = 0; seed < 16; ++seed) {
    Dice dice(seed);
    const std::int64_t run = (64 * kKiB) + dice.between(0, 40);
    expect_exact_host_copy(dice, {dice.between(0, 64),
                                  dice.between(0, 64),
                                  run,
                                  {{2, run + dice.between(0, 9), run + dice.between(0, 9)}}});
  }
}

TEST(HostCopy, EveryInstructionSetMovesTheSameBytes) {
  ASSERT_EQ(line_kernels().back().name, "portable");
  for (int seed = 0; seed < 200; ++seed) {
    Dice dice(seed);
    const std::int64_t run = dice.one_in(20) ? dice.between(16000, 40000) : dice.between(64, 400);
    const StridedCopy::Loop columns{dice.between(1, 6), run + dice.between(0, 70),
                                    dice.one_in(2) ? run : run + dice.between(0, 70)};
    const StridedCopy::Loop rows{dice.between(1, 3), 6 * columns.source_stride,
                                 6 * columns.destination_stride};
    const StridedCopy copy{dice.between(0, 63), dice.between(0, 63), run, {rows, columns}};
    std::vector<std::byte> source(extent(copy, Side::Source).end);
    for (std::byte& value : source) value = static_cast<std::byte>(dice.between(1, 255));
    std::vector<std::byte> expected(extent(copy, Side::Destination).end + 64);
    for (RunCursor at(copy); !at.done(); at.advance(run)) {
      std::copy_n(&source[at.source_offset()], run, &expected[at.destination_offset()]);
    }
    for (const LineKernels& kernels : line_kernels()) {
      for (const PlaneKernel kernel : {kernels.cached, kernels.streaming}) {
        std::vector<std::byte> destination(expected.size());
        kernel({run, rows, columns}, &source[copy.source_offset],
               &destination[copy.destination_offset]);
        ASSERT_TRUE(destination == expected) << kernels.name << ", seed " << seed;
      }
    }
  }
}

TEST(HostCopy, WritesExactlyTheBytesOfTheCopy) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    expect_exact_host_copy(dice, random_copy(dice));
  }
}

TEST(HostCopy, TransposesAcrossRaggedTiles) {
  Dice dice(0);
  for (const std::int64_t size : {1, 2, 3, 4, 8, 16}) {
    SCOPED_TRACE(size);
    const StridedCopy transpose{
        0,
        0,
        size,
        {{70, 2 * 67 * size, size}, {2, 67 * size, 67 * 70 * size}, {67, size, 70 * size}}};
    expect_exact_host_copy(dice, transpose);
    StridedCopy reordered = transpose;
    std::ranges::reverse(reordered.loops);
    expect_exact_host_copy(dice, reordered);
  }
}

TEST(Digest, DoesNotDependOnHowTheBytesAreCut) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const StridedCopy copy = random_copy(dice);
    const Memory source = random_memory(dice, copy, Side::Source);
    std::uint64_t bytewise = 0;
    for (const auto& [from, to] : moves_of(copy)) {
      bytewise += digest_on_host({from, to, 1}, source.data());
    }
    ASSERT_EQ(digest_on_host(copy, source.data()), bytewise);
    ASSERT_EQ(digest_on_host(simplify(copy), source.data()), bytewise);
  }
}

TEST(Digest, NoticesAnyFlippedBitAndMisplacedBytes) {
  Dice dice(0);
  const StridedCopy copy{0, 1, 32};
  Memory source = random_memory(dice, copy, Side::Source);
  const std::uint64_t digest = digest_on_host(copy, source.data());
  for (std::int64_t bit = 0; bit < 8 * copy.run_length; ++bit) {
    Memory changed = source;
    changed[bit / 8] ^= std::byte{1} << (bit % 8);
    EXPECT_NE(digest_on_host(copy, changed.data()), digest);
  }
  EXPECT_NE(digest_on_host({0, 5, 32}, source.data()), digest);
  EXPECT_NE(digest_on_host({16, 1, 16, {{2, -16, 16}}}, source.data()), digest);
}

}  // namespace
}  // namespace shardwire::layout
