#include <cmath>
#include <limits>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "core/fail.hpp"
#include "tests/engine/cluster.hpp"
#include "tests/engine/quantize/fixture.hpp"

namespace shardwire::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Ranks = std::vector<std::vector<Part>>;

/// Beside the maxima, a collective says whether a rank has failed and whether its shards changed.
constexpr std::size_t kFlags = 2;

class Fp8Shares : public Cluster {
 public:
  static Ranks spread(const Weight& weight, const std::string& layout, std::size_t ranks) {
    Ranks parts(ranks);
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      parts[rank] = {weight.part(rank_slice(layout, static_cast<int>(rank), weight.shape))};
    }
    return parts;
  }

  ::testing::AssertionResult refuses(const std::vector<Part>& parts, const ShareOptions& options,
                                     std::initializer_list<std::string_view> words) {
    return fails_with(kInvalid, words, [&] { volume.share("policy", parts, options); });
  }

  BlockFP8 settings{.keys = {"w*"}};
};

TEST_F(Fp8Shares, AnyPlacementGivesTheBitsOfTheWholeTensor) {
  check_random_placements(volume, client, {Device{}}, 60);
}

TEST_F(Fp8Shares, ThreadsShareALargeWeight) {
  const Weight weight = Weight::random("w", {260, 8200}, 1);
  Share share = volume.share("large", {weight.part()}, {.quantize = settings});
  share.publish(1);
  EXPECT_TRUE(offers(client, "large", weight, settings));
}

TEST_F(Fp8Shares, DeltasAreExactAndSmall) {
  check_deltas(volume, client, {}, false);
}

TEST_F(Fp8Shares, DeltasBetweenSnapshotsAreExactAndSmall) {
  check_deltas(volume, client, {}, true);
}

TEST_F(Fp8Shares, ShardsOfWholeBlocksNeedNoCollective) {
  const Weight weight = Weight::random("w", {300, 64}, 1);
  Trainer trainer(volume, "policy", 3);
  // Rank 0 has its block in two parts, and rank 2 has nothing.
  const Ranks parts = {{weight.part(rows(0, 50, 64)), weight.part(rows(50, 78, 64))},
                       {weight.part(rows(128, 172, 64))},
                       {weight.part(rows(300, 0, 64))}};
  ASSERT_TRUE(none_failed(trainer.share(parts, {.quantize = settings})));
  trainer.take_collectives();
  ASSERT_TRUE(none_failed(trainer.publish(1)));
  EXPECT_THAT(trainer.take_collectives(), IsEmpty());
  EXPECT_TRUE(offers(client, "policy", weight, settings));
}

TEST_F(Fp8Shares, OneCollectiveCarriesOnlyTheBlocksThatStraddle) {
  settings.block = {4, 4};
  constexpr std::size_t kKeys = 50;
  constexpr std::size_t kRanks = 8;
  // Two pipeline stages. In each, the edges at rows 10 and 30 cut two rows of three blocks.
  Ranks parts(kRanks);
  std::vector<Weight> weights;
  for (std::size_t i = 0; i < kKeys; ++i) {
    weights.push_back(Weight::random(fmt::format("w{}", i), {40, 12}, i));
    const Ranks shards = spread(weights.back(), "4:S(0)", 4);
    for (std::size_t rank = 0; rank < 4; ++rank)
      parts[(i % 2 * 4) + rank].push_back(shards[rank][0]);
  }
  Trainer trainer(volume, "policy", kRanks);
  ASSERT_TRUE(none_failed(trainer.share(parts, {.quantize = settings})));
  for (const std::size_t size : trainer.take_collectives()) EXPECT_LE(size, (kKeys * 13) + 1);
  ASSERT_TRUE(none_failed(trainer.publish(1)));
  EXPECT_THAT(trainer.take_collectives(), ElementsAre((kKeys * 2 * 3) + kFlags));
  for (const Weight& weight : weights) EXPECT_TRUE(offers(client, "policy", weight, settings));
}

TEST_F(Fp8Shares, ANanFailsAllRanksAndLeavesTheLastSnapshot) {
  const Weight good = Weight::random("w.good", {400, 8}, 1);
  const Weight other = Weight::random("w.other", {8, 8}, 2);
  Ranks parts = spread(good, "2:S(0)", 2);
  parts.push_back({other.part()});  // This rank does not know the key.
  Trainer trainer(volume, "policy", 3);
  ASSERT_TRUE(none_failed(trainer.share(parts, {.copy = true, .quantize = settings})));
  ASSERT_TRUE(none_failed(trainer.publish(1)));
  // In a block that straddles, and in one that does not.
  for (const auto& [row, value] :
       {std::pair(210, std::nanf("")), std::pair(399, -std::numeric_limits<float>::infinity())}) {
    Weight bad = Weight::random("w.good", good.shape, 3);
    bad.values[std::size_t{8} * row] = value;
    overwrite(parts[1][0], spread(bad, "2:S(0)", 2)[1][0]);
    EXPECT_TRUE(all_failed(trainer.publish(2), {"'w.good'", "NaN or an infinity"}));
    for (const auto& share : trainer.shares) EXPECT_EQ(share.value().version(), 1);
    EXPECT_TRUE(offers(client, "policy", good, settings));
  }
  overwrite(parts[1][0], spread(good, "2:S(0)", 2)[1][0]);
  ASSERT_TRUE(none_failed(trainer.publish(2)));
  EXPECT_TRUE(offers(client, "policy", good, settings));
}

TEST_F(Fp8Shares, AnyFailureOfOneRankFailsAll) {
  const Weight weight = Weight::random("w", {8, 8}, 1);
  const Ranks parts = spread(weight, "2:S(0)", 2);
  bool broken = false;
  Trainer trainer(volume, "policy", 2);
  const auto provide = [&](std::size_t rank) {
    if (broken && rank == 1) invalid("the model is away");
    return parts[rank];
  };
  ASSERT_TRUE(none_failed(trainer.share(provide, {.quantize = settings})));
  ASSERT_TRUE(none_failed(trainer.publish(1)));
  broken = true;
  EXPECT_TRUE(all_failed(trainer.publish(2), {"the model is away"}));
  broken = false;
  EXPECT_TRUE(all_failed(trainer.on_all_ranks([&](std::size_t rank) {
    trainer.shares[rank].value().publish(1 + rank);
  }),
                         {"versions must rise"}));
  ASSERT_TRUE(none_failed(trainer.publish(2)));
  EXPECT_TRUE(offers(client, "policy", weight, settings));
}

TEST_F(Fp8Shares, RanksAgreeAgainWhenShardsChange) {
  const Weight weight = Weight::random("w", {200, 8}, 1);
  const Weight added = Weight::random("w2", {9, 8}, 2);
  Ranks parts = spread(weight, "2:S(0)", 2);
  Trainer trainer(volume, "policy", 2);
  const auto provide = [&](std::size_t rank) { return parts[rank]; };
  ASSERT_TRUE(none_failed(trainer.share(provide, {.quantize = settings})));
  ASSERT_TRUE(none_failed(trainer.publish(1)));
  parts[1].push_back(added.part());
  ASSERT_TRUE(none_failed(trainer.publish(2)));
  EXPECT_TRUE(offers(client, "policy", weight, settings));
  EXPECT_TRUE(offers(client, "policy", added, settings));

  parts = {{weight.part(rows(0, 128, 8))}, {weight.part(rows(128, 72, 8))}};
  ASSERT_TRUE(none_failed(trainer.publish(3)));
  EXPECT_TRUE(offers(client, "policy", weight, settings));
  // No collective is due now, so each rank refuses by itself.
  parts = spread(weight, "2:S(0)", 2);
  EXPECT_TRUE(all_failed(trainer.publish(4), {"'w'", "share it again"}));
}

TEST_F(Fp8Shares, AGroupThatLacksPartOfABlockIsRefused) {
  const Ranks parts = spread(Weight::random("w", {128, 8}, 1), "4:S(0)", 4);
  EXPECT_TRUE(refuses(parts[0], {.world_size = 4, .quantize = settings}, {"'w'", "a group"}));
  Trainer half(volume, "policy", 2);
  EXPECT_TRUE(all_failed(half.share({parts[0], parts[1]}, {.quantize = settings}),
                         {"'w'", "no rank of the group holds"}));
  EXPECT_TRUE(all_failed(half.share({parts[2], parts[3]}, {.quantize = settings}),
                         {"'w'", "no rank of the group holds"}));
}

TEST_F(Fp8Shares, WhatOneRankRefusesFailsTheShareOnAll) {
  const Part weight = Weight::random("w", {8, 8}, 1).part();
  Trainer trainer(volume, "policy", 2);
  const Ranks with_bias = {{weight}, {Weight::random("w.bias", {8}, 1).part()}};
  EXPECT_TRUE(
      all_failed(trainer.share(with_bias, {.quantize = settings}), {"'w.bias'", "two dims"}));
  const Ranks stages = {{weight}, {Weight::random("x", {8, 8}, 1).part()}};
  EXPECT_TRUE(all_failed(trainer.share(stages, {.quantize = BlockFP8{{"w", "x", "y*"}}}),
                         {"'y*'", "matches no key"}));
  EXPECT_TRUE(all_failed(trainer.on_all_ranks([&](std::size_t rank) {
    volume.share("policy", stages[rank],
                 {.rank = static_cast<int>(rank),
                  .world_size = 2,
                  .quantize = BlockFP8{.keys = {"*"}, .eps = rank == 0 ? 1e-4F : 1e-6F},
                  .group = [&](std::span<std::int32_t> numbers) { trainer.all_reduce(numbers); }});
  }),
                         {"different"}));
  ASSERT_TRUE(none_failed(trainer.share(stages, {.quantize = BlockFP8{{"w", "x"}}})));
  ASSERT_TRUE(none_failed(trainer.publish(1)));
  EXPECT_EQ(client.keys("policy/").size(), 4);
}

TEST_F(Fp8Shares, ARankThatCannotJoinFailsTheShareOnAll) {
  volume.put("policy/w1", Weight::random("w1", {8, 8}, 1).part().tensor);
  Trainer trainer(second, "policy", 2);
  const Ranks stages = {{Weight::random("w0", {8, 8}, 1).part()},
                        {Weight::random("w1", {8, 8}, 1).part()}};
  EXPECT_TRUE(all_failed(trainer.share(stages, {.quantize = settings}), {"policy"}));
}

TEST_F(Fp8Shares, WithoutAGroupReadersFindAPatternThatMatchesNothing) {
  std::vector<Share> shares;
  for (const char* key : {"w", "x"}) {
    shares.push_back(volume.share(
        "policy", {Weight::random(key, {8, 8}, 1).part()},
        {.rank = std::ssize(shares), .world_size = 2, .quantize = BlockFP8{{"w", "x", "y*"}}}));
    shares.back().publish(1);
  }
  const Part codes{"w", allocate_tensor({8, 8}, DType::Float8E4M3)};
  EXPECT_TRUE(fails_with(kInvalid, {"'y*'", "quantise"},
                         [&] { client.subscribe("policy", {codes}).pull(); }));
}

TEST_F(Fp8Shares, BadInputIsRefusedByName) {
  const Weight weight = Weight::random("w", {8, 8}, 1);
  const Part part = weight.part();
  const ShareOptions options{.quantize = settings};
  EXPECT_TRUE(refuses({source_part("w.ids", {8, 8})}, options, {"'w.ids'", "int32"}));
  EXPECT_TRUE(refuses({{"w", allocate_tensor({8, 8}, DType::Float8E4M3)}}, options, {"float8"}));
  EXPECT_TRUE(refuses({part, {"w_scale_inv", allocate_tensor({1, 1}, DType::Float32)}}, options,
                      {"'w_scale_inv' already"}));
  EXPECT_TRUE(refuses({{"embed", part.tensor}, part}, options, {"'w'", "tied to 'embed'"}));
  EXPECT_TRUE(
      refuses({weight.part(rows(0, 5, 8)), weight.part(rows(4, 4, 8))}, options, {"overlap"}));
  EXPECT_TRUE(refuses({part}, {.quantize = BlockFP8{{"v"}}}, {"'v'", "matches no key", "'w'"}));
  EXPECT_TRUE(refuses({part}, {.quantize = BlockFP8{}}, {"no key to quantise"}));
  EXPECT_TRUE(
      refuses({part}, {.dtype_overrides = {{"w", {}}}, .quantize = settings}, {"names it too"}));
  EXPECT_TRUE(refuses({part}, {.quantize = BlockFP8{.block = {0, 128}}}, {"0 x 128"}));
  EXPECT_TRUE(refuses({part}, {.quantize = BlockFP8{.eps = 0}}, {"eps"}));
  EXPECT_TRUE(refuses({part}, {.group = [](std::span<std::int32_t>) {}}, {"only for quantize"}));
}

TEST_F(Fp8Shares, OnlyTheOtherKeysAreCast) {
  const Weight weight = Weight::random("w", {8, 8}, 1, DType::Float32);
  const Part empty = Weight::random("w.empty", {0, 8}, 1).part();
  const Part norm = Weight::random("norm", {8}, 1, DType::Float32).part();
  Share share = volume.share("policy", {weight.part(), empty, norm},
                             {.dtype = DType::BFloat16, .quantize = settings});
  share.publish(1);
  EXPECT_TRUE(offers(client, "policy", weight, settings));
  EXPECT_EQ(client.get("policy/norm").dtype, DType::BFloat16);
  EXPECT_EQ(client.get("policy/w.empty_scale_inv").shape, (Shape{0, 1}));
}

}  // namespace
}  // namespace shardwire::test
