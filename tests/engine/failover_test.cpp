// Sources that die, freeze and come back.
#include <array>
#include <set>

#include <fmt/core.h>

#include "datapath/peers/data_path.hpp"
#include "registry/directory.hpp"
#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

/// Volumes in other processes, of which ranks r and r + 2 hold the same half of "w".
class Replicas : public ::testing::TestWithParam<std::string> {
 public:
  void start(bool shared, int ranks = 4) {
    owners.clear();
    for (int rank = 0; rank < ranks; ++rank) {
      auto& owner = *owners.emplace_back(
          std::make_unique<PeerProcess>(registry.address(), GetParam(), "", 2 << 20));
      const std::string part = fmt::format("w {} {} 2x2:R,S(0) {}", shape[0], shape[1], rank);
      if (shared) {
        owner.run("share " + part + " caller 60 -");
        owner.run("update 1 1");
      } else {
        owner.run("put " + part + " caller 1");
      }
    }
  }

  /// Packing needs the owner's CPU on every transport.
  [[nodiscard]] Client make_client(Seconds failover_after = Seconds(3600)) const {
    return Client(registry.address(), {{.transports = {GetParam()}}, Method::Pack, failover_after});
  }

  /// Does `harm` to the first volume that is being read, once bytes have landed.
  ReadOptions midway(const std::function<void(PeerProcess&)>& harm) {
    victim = nullptr;
    return {.timeout = Seconds(60), .progress = [this, harm](auto, auto) {
              for (const auto& owner : owners) {
                if (victim == nullptr && owner->counter("leases") > 0) harm(*(victim = &*owner));
              }
            }};
  }

  const Shape shape = {3072, 1024};
  Part out = poisoned_part("w", shape);
  Registry registry;
  std::vector<std::unique_ptr<PeerProcess>> owners;
  PeerProcess* victim = nullptr;
};

TEST_P(Replicas, AKilledSourceIsReplacedOrNamed) {
  for (int turn = 0; turn < 6; ++turn) {
    const bool shared = turn % 2 == 1;
    const bool replicated = turn < 4;
    SCOPED_TRACE(turn);
    start(shared, 4);
    if (!replicated) owners.resize(2);
    Client client = make_client();
    Subscription subscription = client.subscribe("model", {out});
    const auto read = [&](const ReadOptions& options) {
      poison(out);
      return shared ? subscription.pull({.read = options}) : client.get(out, options);
    };
    if (!replicated) {
      EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"127.0.0.1"},
                             [&] { read(midway(&PeerProcess::kill)); }));
      continue;
    }
    const Report report = read(midway(&PeerProcess::kill));
    EXPECT_TRUE(holds(out, 1));
    EXPECT_EQ(report.failovers, 1);
    EXPECT_EQ(report.useful_bytes, out.tensor.num_bytes());
    // The other half is not read again.
    EXPECT_LE(report.wire_bytes, out.tensor.num_bytes() * 3 / 2);
    EXPECT_EQ(read({}).failovers, 0);
    EXPECT_TRUE(holds(out, 1));
  }
}

TEST_P(Replicas, AFrozenSourceIsReplacedAndThenAvoided) {
  for (const bool shared : {false, true}) {
    start(shared);
    out.key = shared ? "model/w" : "w";
    Client client = make_client(Seconds(0.3));
    poison(out);
    EXPECT_GE(client.get(out, midway(&PeerProcess::freeze)).failovers, 1);
    EXPECT_TRUE(holds(out, 1));
    // New readers find it frozen from the start, if they choose it.
    for (Client later : {client, make_client(Seconds(0.3)), make_client(Seconds(0.3))}) {
      poison(out);
      later.get(out, {Seconds(60)});
      EXPECT_TRUE(holds(out, 1));
    }
    poison(out);
    victim->thaw();
    EXPECT_TRUE(eventually([&] { return victim->counter("leases") == 0; }));
    EXPECT_TRUE(is_poisoned(out));
  }
}

TEST_P(Replicas, ASourceThatWasOnlySlowIsReadAgainOnceItAnswers) {
  start(true);
  Client client = make_client(Seconds(5));
  out.key = "model/w";
  const auto sources = [&](const ReadOptions& options) {
    std::set<std::string> addresses;
    for (const auto& traffic : client.get(out, options).sources) addresses.insert(traffic.source);
    return addresses;
  };
  const auto usual = sources(midway([](PeerProcess&) {}));
  victim->freeze();
  EXPECT_NE(sources({}), usual);
  victim->thaw();
  // Well short of the minute for which a source that has failed is avoided.
  const Deadline soon(Seconds(30));
  while (sources({}) != usual) ASSERT_FALSE(soon.expired());
  EXPECT_TRUE(holds(out, 1));
}

TEST_P(Replicas, AReplicaThatHasMovedOnIsNoReplacement) {
  start(true);
  Subscription subscription = make_client().subscribe("model", {out});
  const ReadOptions options = midway([&](PeerProcess& source) {
    for (const auto& owner : owners) {
      if (owner->counter("leases") == 0) owner->run("update 2 2");
    }
    source.kill();
  });
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {"no longer offers"},
                         [&] { subscription.pull({.read = options}); }));
  EXPECT_FALSE(subscription.version());
}

INSTANTIATE_TEST_SUITE_P(Over, Replicas, ::testing::Values("local", "tcp"),
                         [](const auto& test) { return test.param; });

class Failover : public Cluster {};

TEST_F(Failover, BytesFromARevokedSourceAreReadAgain) {
  const std::array parts = {source_part("w", {8, 4}), source_part("w", {8, 4})};
  std::array shares = {
      volume.share("model", {parts[0]}, {.rank = 0, .world_size = 2, .patience = Seconds(0)}),
      second.share("model", {parts[1]}, {.rank = 1, .world_size = 2, .patience = Seconds(0)})};
  for (Share& share : shares) share.publish(1);
  const Part out = poisoned_part("w", {8, 4}, rank_slice("2x2:SS(0,2),S(1)", 3, {8, 4}));
  bool revoked = false;
  const auto revoke = [&](auto, auto) {
    if (std::exchange(revoked, true)) return;
    shares.at(volume.counters().at("leases") > 0 ? 0 : 1).retract();
    poison(out);  // As if the owner had been overwriting it.
  };
  const Report report = client.subscribe("model", {out}).pull({.read = {.progress = revoke}});
  EXPECT_TRUE(holds(out, 1));
  EXPECT_EQ(report.failovers, 1);
  EXPECT_EQ(report.useful_bytes, out.tensor.num_bytes());
  EXPECT_EQ(report.sources.size(), 2);
}

TEST_F(Failover, ARunThatLostARankServesWhatIsLeft) {
  Share top = volume.share("model", {source_part("w", {8, 4}, rows(0, 4, 4))}, {0, 2});
  Share bottom = second.share(
      "model", {source_part("w", {8, 4}, rows(4, 4, 4)), source_part("head", {2})}, {1, 2});
  top.publish(1);
  bottom.publish(1);
  bottom.close();
  const Part upper = poisoned_part("w", {8, 4}, rows(1, 2, 4));
  EXPECT_EQ(client.subscribe("model", {upper}).pull().version, 1);
  EXPECT_TRUE(holds(upper, 1));
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"rank 1", "4-7"}, [&] { client.get("model/w"); }));
  // Leaving "head" untouched would mix versions.
  Subscription lenient =
      client.subscribe("model", {upper, poisoned_part("head", {2})}, {.strict = false});
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"rank 1", "'head'"},
                         [&] { lenient.pull({.read = {Seconds(0.3)}}); }));
}

TEST_F(Failover, AVolumeThatComesBackOnItsPortIsANewOne) {
  const Part out = poisoned_part("w", {8, 4});
  Subscription subscription = client.subscribe("model", {out});
  const std::string address = volume.address();
  Share share = volume.share("model", {source_part("w", {8, 4}, {}, 7)});
  share.publish(7);
  subscription.pull();

  // Its records linger, as they do when a host reboots.
  const datapath::DataPath outsider({});
  const auto directory = registry::open_directory(registry.address(), outsider.network());
  const Deadline deadline(Seconds(60));
  const auto records = directory->transact({.reads = {{"s/model"}}}, deadline).ranges[0].records;
  volume.close();
  for (const registry::Record& record : records) {
    directory->transact({.writes = {{record.key, record.value}}}, deadline);
  }
  Volume restarted(registry.address(), {.listen = address});
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {address}, [&] { subscription.pull(); }));
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"another has its address"},
                         [&] { Client(registry.address()).get("model/w"); }));
  EXPECT_EQ(subscription.version(), 7);

  std::array shares = {
      restarted.share("model", {source_part("w", {8, 4}, Slice{{0, 0}, {8, 1}}, 3)}, {0, 2}),
      second.share("model", {source_part("w", {8, 4}, Slice{{0, 1}, {8, 3}}, 3)}, {1, 2})};
  for (Share& rank : shares) rank.publish(3);
  EXPECT_EQ(subscription.pull().version, 3);
  EXPECT_TRUE(holds(out, 3));
  directory->close();
}

TEST_F(Failover, ReadersSpreadOverReplicas) {
  volume.put(source_part("w", {8, 4}), {.version = 1});
  second.put(source_part("w", {8, 4}), {.version = 1});
  std::set<std::string> sources;
  for (int reader = 0; reader < 40 && sources.size() < 2; ++reader) {
    sources.insert(Client(registry.address()).fetch({{"w"}}).report.sources.at(0).source);
  }
  EXPECT_EQ(sources.size(), 2);
}

}  // namespace
}  // namespace shardwire::test
