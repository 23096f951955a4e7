// What the registry stores and sends for a run of many ranks and keys.
#include <algorithm>
#include <deque>

#include <fmt/format.h>

#include "net/auth/token.hpp"
#include "net/rpc/connection.hpp"
#include "registry/directory.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

constexpr Seconds kPatient{60};

class LargeRuns : public OnEitherBackend {
 public:
  static std::vector<Part> parts(const AnySlice& slice, bool poisoned, std::int64_t keys = 200) {
    std::vector<Part> all;
    for (std::int64_t i = 0; i < keys; ++i) {
      const std::string key = fmt::format("{}.{}", i, std::string(400, 'w'));
      all.push_back(poisoned ? poisoned_part(key, {32, 2}, slice)
                             : source_part(key, {32, 2}, slice, i));
    }
    return all;
  }

  static std::vector<Share> publish(Volume& volume, const std::string& name, std::int64_t ranks,
                                    std::int64_t keys = 200) {
    std::vector<Share> shares;
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      const MeshSlice slice = rank_slice(fmt::format("{}:S(0)", ranks), rank, {32, 2});
      shares.push_back(volume.share(name, parts(slice, false, keys),
                                    {.rank = rank, .world_size = ranks, .copy = true}));
      shares.back().publish(1);
    }
    return shares;
  }

  [[nodiscard]] std::size_t bytes_under(const std::string& prefix) const {
    const auto directory = registry::open_directory(address(), {.token = net::resolve_token({})});
    const auto result = directory->transact({.reads = {{prefix}}}, Deadline(kPatient));
    std::size_t bytes = 0;
    for (const auto& record : result.ranges[0].records)
      bytes += record.key.size() + record.value.size();
    return bytes;
  }

  static bool pulls_all(Client client, const std::string& name) {
    const std::vector<Part> wanted = parts(Whole{}, true);
    client.subscribe(name, wanted).pull({.read = {.timeout = kPatient}});
    std::uint64_t seed = 0;
    return std::ranges::all_of(wanted, [&](const Part& part) { return holds(part, seed++); });
  }
};

TEST_P(LargeRuns, KeysAreStoredOnceAndGoWithTheirLastUser) {
  Volume first(address());
  Volume second(address());
  std::vector<Share> earlier = publish(first, "earlier", 1);
  const std::size_t once = bytes_under("d/v/");
  EXPECT_GT(once, 80'000);
  std::vector<Share> shares = publish(second, "model", 8);
  EXPECT_EQ(bytes_under("d/v/"), once);
  EXPECT_LT(bytes_under("s/model"), 8 * 1000);

  earlier.front().close();
  EXPECT_TRUE(pulls_all(Client(address()), "model"));
  for (Share& share : shares) share.close();
  EXPECT_EQ(bytes_under("d/") + bytes_under("o/"), 0);
}

TEST_P(LargeRuns, TheKeysOfAJobThatEndedAbruptlyAreSweptUpByTheNext) {
  Volume ended(address());
  const std::vector<Share> lost = publish(ended, "lost", 1, 400);
  ended.close();
  EXPECT_TRUE(eventually([&] { return bytes_under("d/u/") == 0; }));
  Volume volume(address());
  const std::vector<Share> shares = publish(volume, "model", 1);
  EXPECT_LT(bytes_under("d/v/"), 100'000);
}

TEST_P(LargeRuns, KeysReturnToARegistryThatHasLostThem) {
  Volume volume(address());
  std::vector<Share> shares = publish(volume, "model", 2);
  stop();
  start_afresh();
  EXPECT_TRUE(pulls_all(Client(address()), "model"));
}

TEST_P(LargeRuns, ALaterPullGetsNoMoreFromTheRegistryForMoreRanks) {
  Volume volume(address());
  const Relay relay(endpoint);
  Client client(address_at(relay.address()));
  const auto bytes_of_later_pull = [&](std::int64_t ranks) {
    const std::string name = fmt::format("model{}", ranks);
    std::vector<Share> shares = publish(volume, name, ranks, 1);
    Subscription subscription = client.subscribe(name, parts(Whole{}, true, 1));
    subscription.pull();
    std::uint64_t least = UINT64_MAX;
    for (std::uint64_t version = 2; version < 5; ++version) {
      for (Share& share : shares) share.publish(version);
      const std::uint64_t before = relay.bytes_from_server();
      EXPECT_EQ(subscription.pull({.min_version = version}).version, version);
      least = std::min(least, relay.bytes_from_server() - before);
    }
    return least;
  };
  EXPECT_LE(bytes_of_later_pull(32), 2 * bytes_of_later_pull(4));
}

TEST_P(LargeRuns, CountingNeverHidesARankThatIsBehindOrGone) {
  Volume volume(address());
  std::vector<Share> shares = publish(volume, "model", 8, 1);
  Client client(address());
  // It reads from the first rank alone.
  Subscription subscription = client.subscribe("model", parts(Slice{{0, 0}, {4, 2}}, true, 1));
  EXPECT_EQ(subscription.pull().version, 1);
  for (std::uint64_t version = 2; version < 10; ++version) {
    Share& late = shares[version - 2];
    for (Share& share : shares) {
      if (&share != &late) share.publish(version);
    }
    EXPECT_EQ(subscription.available(), version - 1);
    late.publish(version);
    EXPECT_EQ(subscription.available(), version);
  }
  for (Share& share : shares) share.publish(10);
  shares.back().close();
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"rank 7"}, [&] {
    client.subscribe("model", parts(Whole{}, true, 1)).pull({.read = {.timeout = Seconds(0.5)}});
  }));
}

INSTANTIATE_TEST_SUITE_P(Both, LargeRuns, both_backends(), backend_name);

}  // namespace
}  // namespace shardwire::test
