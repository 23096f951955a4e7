// Which run is served, while runs start, restart and go.
#include <array>
#include <future>

#include <fmt/core.h>

#include "engine/records/record_keys.hpp"
#include "net/auth/token.hpp"
#include "net/rpc/connection.hpp"
#include "registry/directory.hpp"
#include "tests/engine/cluster.hpp"
#include "tests/engine/pair.hpp"

namespace shardwire::test {
namespace {

class Runs : public Cluster {
 public:
  /// A rank that holds one row of "w", and has published `version`.
  Share start_rank(const std::string& run, int rank, std::uint64_t version, std::uint64_t seed) {
    Share share = volume.share("model", {source_part("w", {2, 4}, rows(rank, 1, 4), seed)},
                               {.rank = rank, .world_size = 2, .run = run});
    share.publish(version);
    return share;
  }

  std::vector<Share> start(const std::string& run, std::uint64_t version, std::uint64_t seed) {
    return {start_rank(run, 0, version, seed), start_rank(run, 1, version, seed)};
  }

  Subscription resharing(const Part& part) {
    return client.subscribe("model", {part}, {.reshare = true});
  }

  bool serves(std::uint64_t seed) { return holds({"", client.get("model/w")}, seed); }

  std::vector<registry::Record> records(const std::string& prefix) {
    return outsider->transact({.reads = {{prefix}}}, deadline).ranges.at(0).records;
  }

  const Deadline deadline{Seconds(120)};
  const std::shared_ptr<registry::Directory> outsider =
      registry::open_directory(registry.address(), {nullptr, net::resolve_token("")});
  const Part out = poisoned_part("w", {2, 4});
};

TEST_F(Runs, WorkersDoNotServeARunWhoseSuccessorHasGone) {
  Subscription holder = resharing(poisoned_part("w", {2, 4}));
  {
    const auto old = start("a", 100, 1);
    holder.pull();
  }
  start("b", 5, 2);
  for (Subscription worker : {resharing(out), holder}) {
    EXPECT_TRUE(fails_with(ErrorCode::Timeout, {}, [&] { worker.pull({.read = {Seconds(0.3)}}); }));
  }
  EXPECT_TRUE(is_poisoned(out));
}

TEST_F(Runs, APullSleepsWhileTheTrainersAreGone) {
  start("a", 1, 1);
  Subscription subscription = client.subscribe("model", {out});
  EXPECT_TRUE(
      fails_with(ErrorCode::Timeout, {}, [&] { subscription.pull({.read = {Seconds(0.5)}}); }));
  EXPECT_LT(client.counters().at("registry_requests"), 8);
}

TEST_F(Runs, AWaitingPullNoticesAWorkerThatReturns) {
  Subscription holder = resharing(poisoned_part("w", {2, 4}));
  {
    const auto job = start("a", 1, 1);
    holder.pull();
  }
  const std::string relays = engine::record_keys::relays("model");
  const registry::Record offer = records(relays).at(0);
  outsider->transact({.erases = {{relays}}}, deadline);
  auto pull = resharing(out).pull_async({.read = {Seconds(20)}});
  EXPECT_FALSE(pull.done(Seconds(0.2)));
  outsider->transact({.writes = {{offer.key, offer.value}}}, deadline);
  EXPECT_EQ(pull.wait().version, 1);
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Runs, AGroupDoesNotMixTwoStartsOfARun) {
  const Part held = poisoned_part("w", {2, 4});
  Subscription holder = resharing(held);
  auto job = start("a", 7, 1);
  holder.pull();
  job.clear();

  // The job restarts after rank 0 has settled for what it holds, and before rank 1 looks.
  Pair pair;
  std::promise<void> restarted;
  const AllGather first = [&, calls = 0](const auto& numbers) mutable {
    if (++calls == 2) {
      job = start("a", 7, 2);
      restarted.set_value();
    }
    return pair.rank(0)(numbers);
  };
  const AllGather last = [&, ready = restarted.get_future().share()](const auto& numbers) {
    auto all = pair.rank(1)(numbers);
    ready.wait();
    return all;
  };
  auto pull = holder.pull_async({.group = first});
  resharing(out).pull({.group = last});
  pull.wait();
  EXPECT_TRUE(holds(held, 2));
  EXPECT_TRUE(holds(out, 2));
}

TEST_F(Runs, ARestartIsNoticedWhileTheDeadRanksAreStillListed) {
  Subscription holder = resharing(out);
  auto job = start("a", 7, 1);
  holder.pull();
  for (const registry::Record& record : records(engine::record_keys::members("model"))) {
    outsider->transact({.writes = {{record.key, record.value}}}, deadline);
  }
  volume.close();
  volume = second;
  job = start("a", 7, 2);
  holder.pull();
  EXPECT_TRUE(holds(out, 2));
}

TEST_F(Runs, AReaderRecordsTheCompletionThatNoRankCould) {
  const auto old = start("a", 100, 1);
  registry::Record before = records(engine::record_keys::completed("model")).at(0);
  auto job = start("b", 5, 2);
  before.revision = 0;
  outsider->transact({.writes = {before}}, deadline);
  EXPECT_TRUE(serves(2));
  job.pop_back();
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"rank 1"},
                         [&] { Client(registry.address()).get("model/w"); }));
}

TEST_F(Runs, RestartingOneRankDoesNotReviveASupersededRun) {
  for (const int successors : {1, 40}) {
    auto old = start("a", 100, 1);
    old.pop_back();
    std::vector<Share> job;
    for (int i = 0; i < successors; ++i) job = start(fmt::format("b{}", i), 5, 2);
    old.push_back(start_rank("a", 1, 100, 1));
    EXPECT_TRUE(serves(2));
    job.clear();
    EXPECT_FALSE(client.exists("model/w"));

    // With all its ranks new, it is another job of that name.
    job = start("a", 100, 3);
    old.pop_back();
    EXPECT_EQ(client.info("model/w").shards.size(), 2);
    EXPECT_TRUE(serves(3));
  }
}

TEST_F(Runs, ARunThatBeganFirstMayCompleteLast) {
  const Share early = start_rank("a", 0, 1, 1);
  const auto other = start("b", 1, 2);
  EXPECT_TRUE(serves(2));
  const Share late = start_rank("a", 1, 1, 1);
  EXPECT_TRUE(serves(1));
}

TEST_F(Runs, ARestartThatBeganFirstMayCompleteLast) {
  start("a", 1, 1);
  const Share early = start_rank("a", 0, 1, 3);
  const auto other = start("b", 1, 2);
  EXPECT_TRUE(serves(2));
  const Share late = start_rank("a", 1, 1, 3);
  EXPECT_TRUE(serves(3));
}

TEST_F(Runs, AGroupAgreesAfterARankCameAndWentAgain) {
  const auto row = [](int rank) { return rows(rank, 1, 4); };
  const auto trainer = [&](int rank) {
    Share share = volume.share("model", {source_part("w", {3, 4}, row(rank))},
                               {.rank = rank, .world_size = 3, .run = "a"});
    share.publish(1);
    return share;
  };
  std::vector<Share> job = {trainer(0), trainer(1), trainer(2)};
  const std::array parts = {poisoned_part("w", {3, 4}, row(0)), poisoned_part("w", {3, 4}, row(1))};
  std::array workers = {resharing(parts[0]), resharing(parts[1])};
  const auto pull_together = [&] {
    Pair pair;
    auto first = workers[0].pull_async({.group = pair.rank(0), .read = {Seconds(20)}});
    workers[1].pull({.group = pair.rank(1), .read = {Seconds(20)}});
    first.wait();
    return holds(parts[0], 1) && holds(parts[1], 1);
  };
  job[1].close();
  job[2].close();
  job[1] = trainer(1);
  EXPECT_TRUE(pull_together());
  job[1].close();
  EXPECT_TRUE(pull_together());
}

TEST_F(Runs, StorageMovesWhileTheRegistryIsAway) {
  Part part = source_part("w", {2, 4});
  Share share = volume.share("model", [&] { return std::vector{part}; });
  share.publish(1);
  registry.close();
  share.update(2, [&] { part = source_part("w", {2, 4}, {}, 2); });
  const Registry restarted({.listen = registry.address()});
  EXPECT_EQ(client.subscribe("model", {out}).pull({.read = {Seconds(60)}}).version, 2);
  EXPECT_TRUE(holds(out, 2));
}

TEST_F(Runs, OnlyTheNewestPullsAreKept) {
  constexpr std::size_t kKept = 32768;
  registry::Transaction earlier;
  auto job = start("a", 1, 1);
  for (std::size_t reader = 0; reader < kKept + 5000; ++reader) {
    earlier.writes.push_back(
        {engine::record_keys::pulled("model", RunId{1}, SubscriptionId{reader}),
         {},
         true,
         registry::Keeper::Nobody});
  }
  outsider->transact(std::move(earlier), deadline);
  const registry::Range pulls{.key = engine::record_keys::pulls("model"), .count_only = true};
  std::int64_t readers = 0;
  std::uint64_t count = UINT64_MAX;
  // One new subscription in 256 prunes.
  while (count >= kKept + 64 && readers < 8192) {
    for (int i = 0; i < 64; ++i, ++readers) client.subscribe("model", {out}).pull();
    count = outsider->transact({.reads = {pulls}}, Deadline(Seconds(60))).ranges.at(0).count;
  }
  EXPECT_LT(count, kKept + 64);
  EXPECT_GE(count, kKept);
  Subscription newest = client.subscribe("model", {out});
  newest.pull();
  job[0].wait_pulled(1, Seconds(60));
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"32768"},
                         [&] { job[0].wait_pulled(kKept + 1, Seconds(1)); }));
}

}  // namespace
}  // namespace shardwire::test
