// Runs whose ranks differ in their keys and slices, as under FSDP1, HSDP and expert parallelism.
#include <random>

#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

using RunLayouts = Cluster;

/// Mostly one of a few ways, so that keys share their plans, and now and then a way of its own.
std::vector<std::pair<std::int64_t, AnySlice>> random_sharding(std::mt19937& random,
                                                               const Shape& shape) {
  std::vector<std::pair<std::int64_t, AnySlice>> shards;
  const std::array layouts = {"6:S(0)", "2x3:R,S(0)", "2x3:S(1),S(0)", "6:R"};
  if (const std::size_t kind = random() % 6; kind < layouts.size()) {
    for (std::int64_t rank = 0; rank < 6; ++rank) {
      shards.emplace_back(rank, rank_slice(layouts.at(kind), rank, shape));
    }
  } else if (kind == 4) {
    for (std::int64_t row = 0; row < shape[0]; ++row) {
      shards.emplace_back(random() % 6, rows(row, 1, shape[1]));
    }
  } else {
    const std::int64_t size = shape[0] * shape[1];
    const auto cut = static_cast<std::int64_t>(random() % 3) * 7;
    for (std::int64_t rank = 0; rank < 6; ++rank) {
      if (rank % 2 == 1 && random() % 2 == 0) continue;
      shards.emplace_back(rank, rank == 2   ? FlatSlice{0, cut}
                                : rank == 4 ? FlatSlice{cut, size}
                                            : FlatSlice{0, 0});
    }
  }
  return shards;
}

TEST_F(RunLayouts, EveryKeyGetsItsOwnBytesWhateverItSharesWithOthers) {
  for (unsigned seed = 0; seed < 4; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::vector<Part>> held(6);
    std::vector<Part> wanted;
    for (std::uint64_t i = 0; i < 150; ++i) {
      const std::string key = fmt::format("{}.{}", random() % 9, i);
      const Shape shape = {4 + (3 * static_cast<std::int64_t>(random() % 2)), 6};
      for (const auto& [rank, slice] : random_sharding(random, shape)) {
        held[rank].push_back(source_part(key, shape, slice, i));
      }
      wanted.push_back(
          poisoned_part(key, shape, rank_slice(random() % 2 == 0 ? "2:S(0)" : "2:S(1)", 1, shape)));
    }
    const std::string name = fmt::format("model{}", seed);
    std::vector<Share> shares;
    for (std::int64_t rank = 0; rank < 6; ++rank) {
      shares.push_back(
          (rank % 2 == 0 ? volume : second)
              .share(name, held[rank], {.rank = rank, .world_size = 6, .copy = seed % 2 == 0}));
      shares.back().publish(1);
    }
    client.subscribe(name, wanted).pull({.read = {.verify = seed < 2}});
    for (std::uint64_t i = 0; i < wanted.size(); ++i) ASSERT_TRUE(holds(wanted[i], i)) << seed;
  }
}

TEST_F(RunLayouts, AnEmptyShardAtARankWithOtherKeysMixesNoKeysUp) {
  // Which member comes first is chance.
  for (int round = 0; round < 12; ++round) {
    const std::string name = fmt::format("model{}", round);
    Share first =
        volume.share(name, {source_part("a", {4, 4}, {}, 1), source_part("b", {4, 4}, {}, 2)},
                     {.rank = 0, .world_size = 2});
    Share other =
        second.share(name, {source_part("a", {4, 4}, rows(0, 0, 4)), source_part("c", {1})},
                     {.rank = 1, .world_size = 2});
    first.publish(1);
    other.publish(1);
    const std::vector wanted = {poisoned_part("a", {4, 4}), poisoned_part("b", {4, 4})};
    client.subscribe(name, wanted).pull();
    ASSERT_TRUE(holds(wanted[0], 1) && holds(wanted[1], 2));
    EXPECT_EQ(client.info(name + "/a").shards.size(), 2);
  }
}

TEST_F(RunLayouts, KeysThatShareAPlanStillTakeTurnsAmongReplicas) {
  std::vector<Part> held;
  std::vector<Part> wanted;
  for (int i = 0; i < 64; ++i) {
    held.push_back(source_part(std::to_string(i), {4, 4}));
    wanted.push_back(poisoned_part(std::to_string(i), {4, 4}));
  }
  Share first = volume.share("model", held, {.rank = 0, .world_size = 2});
  Share other = second.share("model", held, {.rank = 1, .world_size = 2});
  first.publish(1);
  other.publish(1);
  const Report report = client.subscribe("model", wanted).pull();
  std::map<std::string, std::uint64_t> bytes;
  for (const SourceTraffic& source : report.sources) bytes[source.source] += source.useful_bytes;
  EXPECT_EQ(bytes[volume.address()], report.useful_bytes / 2);
}

TEST_F(RunLayouts, PlanningEndsWhenThePullIsOutOfTime) {
  constexpr std::int64_t kRows = 2000;
  std::vector<Part> held;
  std::vector<Part> wanted;
  for (std::int64_t i = 0; i < kRows; ++i) {
    held.push_back(source_part("w", {kRows, kRows}, Slice{{i, 0}, {1, kRows}}));
    wanted.push_back(poisoned_part("w", {kRows, kRows}, Slice{{0, i}, {kRows, 1}}));
  }
  Share share = volume.share("model", held);
  share.publish(1);
  // Rows against columns make four million copies, which take seconds to list.
  Subscription subscription = client.subscribe("model", wanted);
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {},
                         [&] { subscription.pull({.read = {.timeout = Seconds(0.1)}}); }));
  EXPECT_EQ(client.counters().at("plans_built"), 0);
}

}  // namespace
}  // namespace shardwire::test
