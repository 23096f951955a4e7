// Failover among replicas that have all failed before.
#include <array>

#include <fmt/core.h>

#include "engine/client/fetch.hpp"
#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

/// Two processes that each hold all of "w", both put and shared.
class Suspects : public ::testing::Test {
 public:
  Suspects() {
    for (int rank = 0; rank < 2; ++rank) {
      PeerProcess& owner = owners.at(rank);
      owner.run(fmt::format("put w 8 4 2:R {} caller 1", rank));
      owner.run(fmt::format("share w 8 4 2:R {} caller 60 -", rank));
      owner.run("update 1 1");
    }
  }

  /// A client at which rank 0 has failed, and then rank 1.
  std::unique_ptr<engine::ClientCore> wary_client() const {
    auto client = std::make_unique<engine::ClientCore>(
        registry.address(), ClientOptions{.transport = {{"tcp"}}, .failover_after = Seconds(0.5)});
    auto members = client->catalog.find_share("model", deadline)->run().members;
    std::ranges::sort(members, {}, [](const auto& member) { return member.state->rank; });
    for (const auto& member : members)
      client->data_path.health().mark_failed(member.manifest->owner.id);
    return client;
  }

  static Report read(engine::ClientCore& client, const std::string& key,
                     const ReadOptions& options = {}) {
    const Fetched fetched = engine::fetch(client, {{key}}, options, Deadline(Seconds(8)));
    EXPECT_TRUE(holds({"", fetched.values.at(0).tensor}, 1));
    return fetched.report;
  }

  /// Keeps the owners listed after their deaths, as etcd does for a while.
  void take_over_records(registry::Directory& directory) const {
    const registry::Result all = directory.transact({.reads = {{"k/"}, {"s/"}}}, deadline);
    for (const registry::RangeResult& range : all.ranges) {
      for (const registry::Record& record : range.records) {
        if (!record.durable) directory.transact({.writes = {{record.key, record.value}}}, deadline);
      }
    }
  }

  const Deadline deadline{Seconds(120)};
  Registry registry;
  std::array<PeerProcess, 2> owners = {PeerProcess(registry.address(), "tcp"),
                                       PeerProcess(registry.address(), "tcp")};
};

TEST_F(Suspects, AFrozenSourceGivesWayToAnEarlierSuspect) {
  for (const bool verify : {false, true}) {
    PeerProcess* frozen = nullptr;
    const auto freeze_the_source = [&](auto, auto) {
      if (frozen != nullptr) return;
      frozen = &owners.at(owners[0].counter("leases") > 0 ? 0 : 1);
      frozen->freeze();
    };
    EXPECT_GE(
        read(*wary_client(), "w", {.progress = freeze_the_source, .verify = verify}).failovers, 1);
    frozen->thaw();
    EXPECT_TRUE(
        eventually([&] { return owners[0].counter("leases") + owners[1].counter("leases") == 0; }));
  }
}

TEST_F(Suspects, AKilledSourceThatIsStillListedGivesWayToAnEarlierSuspect) {
  const auto keeper = wary_client();
  take_over_records(*keeper->directory);
  owners[0].kill();
  for (const char* key : {"w", "model/w"}) {
    for (int reader = 0; reader < 8; ++reader) read(*wary_client(), key);
  }
  owners[1].kill();
  for (const char* key : {"w", "model/w"}) {
    EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {}, [&] { read(*wary_client(), key); }));
  }
}

TEST_F(Suspects, WhatAReplicaTakesOverIsVerified) {
  const Part out = poisoned_part("w", {8, 4});
  bool killed = false;
  const auto kill_and_then_damage = [&](auto, auto) {
    if (std::exchange(killed, true)) {
      poison(out);
    } else {
      owners.at(owners[0].counter("leases") > 0 ? 0 : 1).kill();
    }
  };
  Client client(registry.address(), {.transport = {{"tcp"}}});
  EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {"'w'", "(after: "}, [&] {
    client.get(out, {.progress = kill_and_then_damage, .verify = true});
  }));
  client.get(out, {.verify = true});
  EXPECT_TRUE(holds(out, 1));
}

}  // namespace
}  // namespace shardwire::test
