// What a pull costs when each of many trainers holds a few rows of many tensors.
#include <deque>

#include "tests/engine/transport_fixture.hpp"

namespace shardwire::test {
namespace {

std::string expert(std::int64_t number) {
  return fmt::format("model.layers.{}.mlp.experts.{}.weight", number / 64, number % 64);
}

class ManyRanks : public OverTransport {
 public:
  /// Rows of `keys` tensors, each in memory of its own.
  void publish(std::int64_t ranks, std::int64_t keys, const Shape& shape) {
    TransportOptions options{.transports = {transport()}};
    if (!device("rxe0").empty()) options.devices = {device("rxe0")};
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      const MeshSlice slice = rank_slice(fmt::format("{}:S(0)", ranks), rank, shape);
      std::vector<Part>& parts = held.emplace_back();
      for (std::int64_t i = 0; i < keys; ++i) {
        parts.push_back(source_part(expert(i), shape, slice, i, GetParam().source));
      }
      shares.push_back(volumes.emplace_back(registry.address(), VolumeOptions{options})
                           .share("model", parts,
                                  {.rank = rank, .world_size = ranks, .copy = memory() == "copy"}));
      shares.back().publish(1);
    }
  }

  static std::vector<Part> wanted(std::int64_t keys, const Shape& shape,
                                  const std::string& layout) {
    std::vector<Part> parts;
    parts.reserve(keys);
    for (std::int64_t i = 0; i < keys; ++i) {
      parts.push_back(poisoned_part(expert(i), shape, rank_slice(layout, 1, shape)));
    }
    return parts;
  }

  static bool hold_seeds(const std::vector<Part>& parts, std::uint64_t first) {
    return std::ranges::all_of(parts, [&](const Part& part) { return holds(part, first++); });
  }

  void update(std::uint64_t version, std::uint64_t first_seed) {
    for (std::size_t rank = 0; rank < shares.size(); ++rank) {
      shares[rank].update(version, [&] {
        for (std::uint64_t seed = first_seed; const Part& part : held[rank]) fill(part, seed++);
      });
    }
  }

  std::vector<std::vector<Part>> held;
  std::deque<Volume> volumes;
  std::vector<Share> shares;
};

TEST_P(ManyRanks, SmallPiecesCostFewRequestsNoSpareBytesAndLittleMetadata) {
  constexpr std::int64_t kRanks = 3;
  constexpr std::int64_t kKeys = 400;
  const Shape shape = {2 * kRanks, 64};
  publish(kRanks, kKeys, shape);
  const std::vector<Part> parts = wanted(kKeys, shape, "2:S(1)");
  Client client = make_client();
  Subscription subscription = client.subscribe("model", parts);
  const Report first = subscription.pull();
  ASSERT_TRUE(hold_seeds(parts, 0));
  EXPECT_EQ(first.wire_bytes, first.useful_bytes);
  if (transport() != "local" && transport() != "ucx") {
    EXPECT_GE(first.useful_bytes / first.operations, 32 << 10);
  }
  if (!from_gpu()) {
    EXPECT_LE(client.counters().at("control_bytes"), 16 * kRanks * kKeys);
  }

  // Snapshots alternate between two buffers, and each has its lists.
  for (std::uint64_t version = 2; version <= 3; ++version) {
    update(version, version * kKeys);
    const std::uint64_t before = client.counters().at("control_bytes");
    subscription.pull({.version = version});
    ASSERT_TRUE(hold_seeds(parts, version * kKeys));
    if (version == 3) {
      EXPECT_LE(client.counters().at("control_bytes") - before, 600 * kRanks);
    }
  }
  subscription.close();
  for (const Volume& volume : volumes) {
    EXPECT_TRUE(eventually([&] { return volume.counters().at("copy_lists") == 0; }));
  }
}

TEST_P(ManyRanks, SmallShardsThatLieSideBySideAreReadAsOneRange) {
  if (memory() != "copy" || transport() != "tcp") GTEST_SKIP() << "it takes a snapshot and a link";
  constexpr std::int64_t kKeys = 400;
  // Snapshots start on cache lines, so each row of 1,012 bytes is followed by a gap of 12.
  const Shape shape = {4, 253};
  publish(4, kKeys, shape);
  const std::vector<Part> parts = wanted(kKeys, shape, "2:S(0)");
  const Report report = make_client().subscribe("model", parts).pull({.read = {.verify = true}});
  EXPECT_TRUE(hold_seeds(parts, 0));
  EXPECT_EQ(report.method, "span");
  EXPECT_EQ(report.operations, 2);
  EXPECT_EQ(report.wire_bytes, 2 * ((kKeys * 1024) - 12));
  // The other ranks were not even asked where their shards lie.
  EXPECT_EQ(volumes[0].counters().at("connections_accepted"), 0);
}

TEST_P(ManyRanks, FinelySplitViewsAreStagedInGroupsOnTheirOwnDevice) {
  constexpr std::int64_t kKeys = 3;
  const Shape shape = {64, 32};
  publish(2, kKeys, shape);
  std::vector<Part> split = wanted(kKeys, shape, "2:R");
  for (Part& part : split) {
    // Even rows go to the first half of the memory, and odd ones to the second.
    part.tensor.shape = {32, 2, 32};
    part.tensor.strides = {32, 1024, 1};
    part.slice = Slice{{0, 0}, shape};
  }
  const std::vector<Part> plain = wanted(kKeys, shape, "2:R");
  Client client = make_client();
  client.subscribe("model", plain).pull();
  const Report report = client.subscribe("model", split, {.staging_bytes = 12 << 10}).pull();
  EXPECT_EQ(report.staged_bytes, report.useful_bytes);
  ASSERT_TRUE(hold_seeds(plain, 0));
  for (std::size_t i = 0; i < split.size(); ++i) {
    EXPECT_EQ(bytes_of(split[i].tensor), bytes_of(plain[i].tensor));
  }
}

INSTANTIATE_TEST_SUITE_P(All, ManyRanks, ::testing::ValuesIn(all_ways()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace shardwire::test
