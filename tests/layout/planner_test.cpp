#include "layout/planning/planner.hpp"

#include <map>
#include <set>

#include <gtest/gtest.h>

#include "core/tensor/tensor.hpp"
#include "layout/copies.hpp"
#include "layout/mesh.hpp"
#include "layout/planning/coverage.hpp"
#include "tests/layout/reference.hpp"
#include "tests/support/errors.hpp"

namespace shardwire::layout {
namespace {

using test::Dice;
using test::fails_with;
using test::kHuge;
using Plan = std::vector<PlannedCopy>;

constexpr std::int64_t kElementSize = 2;

Shard dense_shard(const AnySlice& slice, const Shape& shape) {
  return {select(slice, shape), 0,
          dense_strides(shardwire::local_shape(slice, shape), kElementSize)};
}

std::vector<Shard> dense_shards(std::string_view text, const Shape& shape) {
  const MeshLayout layout = MeshLayout::parse(text);
  std::vector<Shard> shards(layout.world_size());
  for (std::int64_t rank = 0; rank < std::ssize(shards); ++rank) {
    shards[rank] = dense_shard(layout.slice(rank, shape.size()), shape);
  }
  return shards;
}

std::vector<Source> one_owner_each(const std::vector<Shard>& shards) {
  std::vector<Source> sources(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) sources[i] = {&shards[i], i};
  return sources;
}

Plan plan(const Shape& shape, const Shard& destination, const std::vector<Shard>& shards) {
  return Planner().plan(shape, kElementSize, destination, one_owner_each(shards));
}

std::vector<Slice> gaps_of(const Shape& shape, const std::vector<Shard>& shards) {
  std::vector<const Selection*> selections(shards.size());
  for (std::size_t i = 0; i < shards.size(); ++i) selections[i] = &shards[i].selection;
  return find_gaps(shape, selections);
}

/// The flat global index of each element, in local order.
Shape global_indices(const Selection& selection, const Shape& shape) {
  if (const auto& flat = selection.flat) {
    return test::element_offsets(flat->start, {flat->size()}, {1});
  }
  const Shape strides = dense_strides(shape);
  Shape indices = {0};
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    Shape steps;
    for (const Interval& run : selection.intervals[dim]) {
      for (std::int64_t i = run.start; i < run.stop; ++i) steps.push_back(i * strides[dim]);
    }
    indices = test::add_each(indices, steps);
  }
  return indices;
}

/// The offset in memory of each global index that the shard holds.
std::map<std::int64_t, std::int64_t> places(const Shard& shard, const Shape& shape) {
  const Shape indices = global_indices(shard.selection, shape);
  const Shape offsets =
      test::element_offsets(shard.offset, local_shape(shard.selection), shard.strides);
  std::map<std::int64_t, std::int64_t> result;
  for (std::size_t i = 0; i < indices.size(); ++i) result[indices[i]] = offsets[i];
  return result;
}

/// Checks that each byte comes once, from the right place in a nearest holder, or that the plan is
/// refused for a real gap. Returns whether there was a plan.
bool expect_exact_plan(const Shape& shape, const Shard& destination,
                       const std::vector<Source>& sources) {
  using Origin = std::pair<std::size_t, std::int64_t>;
  std::vector<std::map<std::int64_t, std::int64_t>> held(sources.size());
  for (std::size_t i = 0; i < sources.size(); ++i) held[i] = places(*sources[i].shard, shape);
  std::map<std::int64_t, std::set<Origin>> allowed;
  const auto make_plan = [&] { return Planner().plan(shape, kElementSize, destination, sources); };
  for (const auto& [index, offset] : places(destination, shape)) {
    std::map<int, std::vector<Origin>> by_distance;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (held[i].contains(index)) by_distance[sources[i].distance].emplace_back(i, held[i][index]);
    }
    if (by_distance.empty()) {
      EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {}, make_plan));
      return false;
    }
    for (const auto& [source, from] : by_distance.begin()->second) {
      for (int i = 0; i < kElementSize; ++i) allowed[offset + i].emplace(source, from + i);
    }
  }
  for (const auto& [source, copy] : make_plan()) {
    EXPECT_GT(total_bytes(copy), 0);
    EXPECT_EQ(simplify(copy), copy);
    for (const auto& [from, to] : test::moves_of(copy)) {
      EXPECT_TRUE(allowed[to].contains({source, from})) << "byte " << to;
      allowed.erase(to);
    }
  }
  EXPECT_EQ(allowed.size(), 0);
  return true;
}

/// Slices that cover the tensor, unless they are loose boxes.
std::vector<AnySlice> random_slices(Dice& dice, const Shape& shape) {
  std::vector<AnySlice> slices;
  if (dice.one_in(4)) {
    const std::int64_t elements = count_elements(shape);
    for (FlatSlice flat; flat.stop < elements || slices.empty(); slices.emplace_back(flat)) {
      flat = {flat.stop, dice.between(flat.stop, elements)};
    }
  } else if (dice.one_in(3)) {
    for (std::int64_t left = dice.between(1, 6); left > 0; --left) {
      Slice box;
      for (const std::int64_t size : shape) {
        box.offsets.push_back(dice.between(0, size / 2));
        box.shape.push_back(dice.between(size / 3, size - box.offsets.back()));
      }
      slices.emplace_back(box);
    }
  } else {
    MeshLayout layout{dice.shape(dice.between(1, 3), 1, 3)};
    for (std::size_t axis = 0; axis < layout.mesh.size(); ++axis) {
      layout.placements.push_back({static_cast<Placement::Kind>(dice.pick({0, 1, 2, 2})),
                                   dice.between(-1, 1), dice.between(1, 5)});
    }
    for (std::int64_t rank = 0; rank < layout.world_size(); ++rank) {
      slices.emplace_back(layout.slice(rank, shape.size()));
    }
  }
  return slices;
}

std::vector<Shard> random_shards(Dice& dice, const Shape& shape, std::int64_t layouts) {
  std::vector<Shard> shards;
  for (; layouts > 0; --layouts) {
    for (const AnySlice& slice : random_slices(dice, shape)) {
      if (!shards.empty() && dice.one_in(12)) continue;
      shards.push_back({select(slice, shape), dice.between(0, 1000),
                        dice.strides(shardwire::local_shape(slice, shape), kElementSize)});
    }
  }
  return shards;
}

Shape random_shape(Dice& dice) {
  const std::int64_t rank = dice.pick({0, 1, 2, 2, 2, 3, 4});
  return dice.shape(rank, dice.one_in(20) ? 0 : 1, rank > 2 ? 5 : 18);
}

TEST(Planner, AgreesWithAnElementwiseReference) {
  std::map<bool, int> planned;
  for (int seed = 0; seed < 1500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Shape shape = random_shape(dice);
    std::vector<Shard> shards = random_shards(dice, shape, dice.between(1, 3));
    for (Shard& shard : shards) {
      if (!shard.strides.empty() && dice.one_in(8)) shard.strides[0] = 0;
    }
    std::vector<Source> sources = one_owner_each(shards);
    for (Source& source : sources) source.distance = static_cast<int>(dice.pick({0, 1, 1, 2}));
    ++planned[expect_exact_plan(shape, random_shards(dice, shape, 1).front(), sources)];
  }
  EXPECT_GT(planned[true], 1000);
  EXPECT_GT(planned[false], 50);
}

TEST(Planner, EmptyShardsAreNoOps) {
  const Shape shape = {5, 3};
  const auto shards = dense_shards("4:S(0)", shape);
  ASSERT_EQ(local_shape(shards[3].selection), (Shape{0, 3}));
  EXPECT_TRUE(gaps_of(shape, shards).empty());
  for (const char* readers : {"2:S(0)", "8:S(0)"}) {
    for (const Shard& reader : dense_shards(readers, shape)) {
      EXPECT_TRUE(expect_exact_plan(shape, reader, one_owner_each(shards)));
    }
  }
  EXPECT_TRUE(plan(shape, dense_shards("8:S(0)", shape)[7], {}).empty());
}

TEST(Planner, RefusesMissingRowsAndStridesThatDoNotFit) {
  const Shape shape = {8, 4};
  Shard whole = dense_shard(Whole{}, shape);
  const std::vector shards = {dense_shard(Slice{{0, 0}, {6, 4}}, shape)};
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"rows 6-7 ([6:8, 0:4])"},
                         [&] { plan(shape, whole, shards); }));
  whole.strides.pop_back();
  EXPECT_TRUE(
      fails_with(ErrorCode::InvalidArgument, {"strides [8]"}, [&] { plan(shape, whole, shards); }));
}

TEST(Planner, SizeDoesNotGrowWithRows) {
  const Shape shape = {kHuge, 768};
  const Plan copies = plan(shape, dense_shards("4:S(1)", shape)[1], dense_shards("2:S(0)", shape));
  ASSERT_EQ(copies.size(), 2);
  EXPECT_EQ(copies[1].copy, (StridedCopy{384, kHuge / 2 * 384, 384, {{kHuge / 2, 1536, 384}}}));
}

TEST(Planner, MergesEvenlySpacedBoxesOfOneSource) {
  const Shape shape = {400, 600};
  const Shard whole = dense_shard(Whole{}, shape);
  const auto strided = dense_shards("2x2:SS(0,100),SS(1,50)", shape);
  EXPECT_EQ(plan(shape, whole, strided).size(), 4);
  const Plan from_replicas = plan(shape, strided[0], {whole, whole});
  ASSERT_EQ(from_replicas.size(), 1);
  EXPECT_EQ(from_replicas[0].copy, (StridedCopy{0, 0, 12, {{100, 4800, 1200}, {100, 24, 12}}}));
  const Plan flat = plan(shape, dense_shard(FlatSlice{7, 5000}, shape), {whole});
  ASSERT_EQ(flat.size(), 1);
  EXPECT_EQ(flat[0].copy, (StridedCopy{14, 0, 9986}));
}

TEST(Planner, SpreadsABatchOverTheNearestReplicas) {
  const Shape shape = {8, 4};
  const auto replicas = dense_shards("4:R", shape);
  auto sources = one_owner_each(replicas);
  sources[2].distance = 1;
  const auto source_for = [&](Planner planner, int reads) {
    std::map<std::size_t, int> uses;
    while (reads-- > 0) ++uses[planner.plan(shape, kElementSize, replicas[0], sources)[0].source];
    return uses;
  };
  EXPECT_EQ(source_for(Planner(), 30), (std::map<std::size_t, int>{{0, 10}, {1, 10}, {3, 10}}));
  std::set<std::size_t> first_choices;
  for (int seed = 0; seed < 32; ++seed) {
    first_choices.insert(source_for(Planner(seed), 1).begin()->first);
  }
  EXPECT_EQ(first_choices, (std::set<std::size_t>{0, 1, 3}));
}

// Comparing each shard with each other one would take minutes here.
TEST(Planner, GivesOneCopyForEachOfVeryManyShards) {
  const Shape shape = {1 << 20, 1 << 20};
  for (const char* layout : {"32768:S(1)", "256x128:S(0),S(1)"}) {
    auto shards = dense_shards(layout, shape);
    EXPECT_EQ(plan(shape, dense_shard(Whole{}, shape), shards).size(), shards.size());
    shards.pop_back();
    EXPECT_EQ(gaps_of(shape, shards).size(), 1);
  }
}

TEST(Coverage, GapsAreExactlyTheMissingElements) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Shape shape = random_shape(dice);
    const auto shards = random_shards(dice, shape, dice.between(0, 2));
    Shape times(count_elements(shape));
    for (const Shard& shard : shards) {
      for (const std::int64_t index : global_indices(shard.selection, shape)) times[index] = 1;
    }
    for (const Slice& gap : gaps_of(shape, shards)) {
      for (const std::int64_t index : global_indices(select(gap, shape), shape)) ++times[index];
    }
    ASSERT_EQ(times, Shape(times.size(), 1));
  }
}

TEST(Coverage, DescribesGapsBriefly) {
  const auto describe = [](const Shape& shape, const char* layout, const Shape& ranks) {
    std::vector<Shard> shards;
    for (const std::int64_t rank : ranks) shards.push_back(dense_shards(layout, shape)[rank]);
    return describe_gaps(gaps_of(shape, shards), shape);
  };
  EXPECT_EQ(describe({8, 4, 4}, "2:S(0)", {0, 0}), "rows 4-7 ([4:8, 0:4, 0:4])");
  EXPECT_EQ(describe({8, 4}, "2x2:S(0),S(1)", {0, 2}), "[0:8, 2:4]");
  EXPECT_EQ(describe({20}, "2:SS(0,10)", {0}),
            "row 1 ([1:2]), row 3 ([3:4]), row 5 ([5:6]), row 7 ([7:8]) and 6 more");
  EXPECT_EQ(describe({}, "1:R", {}), "the only element");
}

}  // namespace
}  // namespace shardwire::layout
