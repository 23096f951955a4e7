// share and subscribe.
#include <array>
#include <fstream>
#include <future>
#include <thread>

#include "tests/engine/cluster.hpp"
#include "tests/engine/pair.hpp"

namespace shardwire::test {
namespace {

/// One rank of "model", holding half the rows of "w". Version v is filled with seed v + `salt`.
struct Trainer {
  Trainer(Volume& volume, int rank, ShareOptions options = {}, std::uint64_t seed_salt = 0)
      : part(source_part("w", {8, 4}, rows(4L * rank, 4, 4))),
        share(volume.share("model", {part}, with_rank(std::move(options), rank))),
        salt(seed_salt) {}

  static ShareOptions with_rank(ShareOptions options, int rank) {
    options.rank = rank;
    options.world_size = 2;
    return options;
  }

  void step(std::uint64_t version) {
    share.update(version, [&] { fill(part, version + salt); });
  }

  Part part;
  Share share;
  std::uint64_t salt;
};

class Shares : public Cluster {
 public:
  ::testing::AssertionResult times_out(std::initializer_list<std::string_view> words,
                                       PullOptions options = {}) {
    options.read.timeout = Seconds(0.3);
    return fails_with(ErrorCode::Timeout, words, [&] { subscription.pull(options); });
  }

  Part out = poisoned_part("w", {8, 4});
  Subscription subscription = client.subscribe("model", {out});
};

TEST_F(Shares, ASubscriptionMayComeBeforeTheTrainers) {
  EXPECT_TRUE(times_out({"'model'", "no rank has published", "none shares this name"}));
  auto pull = subscription.pull_async({.min_version = 2});
  Trainer top(volume, 0);
  Trainer bottom(second, 1);
  top.step(1);
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"rank 1"}, [&] { client.get("model/w"); }));
  bottom.step(1);
  EXPECT_TRUE(holds({"", client.get("model/w")}, 1));
  EXPECT_EQ(client.keys(), std::vector<std::string>{"model/w"});
  EXPECT_FALSE(pull.done());
  top.step(2);
  bottom.step(2);
  EXPECT_EQ(pull.wait().version, 2);
  EXPECT_TRUE(holds(out, 2));
  EXPECT_EQ(subscription.version(), 2);
  EXPECT_NE(subscription.explain().find(second.address()), std::string::npos);
}

TEST_F(Shares, ALaterVersionCostsAFewMessagesWhateverTheTensors) {
  std::vector<Part> parts;
  std::vector<Part> outs;
  for (int i = 0; i < 2000; ++i) {
    parts.push_back(source_part(std::to_string(i), {4}, {}, i));
    outs.push_back(poisoned_part(std::to_string(i), {4}));
  }
  Share share = volume.share("many", [&] { return parts; });
  Subscription many = client.subscribe("many", [&] { return outs; });
  share.publish(1);
  many.pull();
  const Counters reader = client.counters();
  const Counters owner = volume.counters();
  share.publish(2);
  many.pull({.min_version = 2});
  const auto grown = [](const Counters& now, const Counters& before, const char* name) {
    return now.at(name) - before.at(name);
  };
  // A lease, its confirmation and its release, and one slot that is packed and given back.
  EXPECT_EQ(grown(client.counters(), reader, "control_messages"), 5);
  EXPECT_LT(grown(client.counters(), reader, "control_bytes"), 500);
  EXPECT_EQ(grown(client.counters(), reader, "registry_requests"), 2);
  EXPECT_EQ(grown(client.counters(), reader, "plans_built"), 0);
  EXPECT_EQ(grown(client.counters(), reader, "regions_registered"), 0);
  EXPECT_EQ(grown(volume.counters(), owner, "regions_registered"), 0);
  EXPECT_EQ(grown(volume.counters(), owner, "registry_requests"), 1);
  EXPECT_EQ(volume.counters().at("volume_memory_bytes"), 0);
  EXPECT_TRUE(holds(outs.back(), 1999));
}

TEST_F(Shares, RanksAtDifferentVersionsNeverCombine) {
  Trainer top(volume, 0);
  Trainer bottom(second, 1);
  top.step(1);
  bottom.step(1);
  subscription.pull();
  top.step(2);
  EXPECT_TRUE(times_out({"version 2"}));
  EXPECT_TRUE(holds(out, 1));
  EXPECT_EQ(subscription.version(), 1);
  Subscription top_only = client.subscribe("model", {poisoned_part("w", {8, 4}, rows(0, 4, 4))});
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {}, [&] { top_only.pull({.read = {Seconds(0.2)}}); }));
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {"version 1"},
                         [&] { subscription.pull({.version = 1}); }));
}

TEST_F(Shares, RetractWaitsForASlowReader) {
  Trainer top(volume, 0);
  Trainer bottom(second, 1);
  top.step(1);
  bottom.step(1);
  std::future<void> update;
  const auto dawdle = [&](auto, auto) {
    if (update.valid()) return;
    EXPECT_FALSE(subscription.version());
    update = std::async(std::launch::async, [&] {
      bottom.step(2);
      top.step(2);
    });
    EXPECT_EQ(update.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  };
  EXPECT_EQ(subscription.pull({.read = {.progress = dawdle}}).version, 1);
  EXPECT_TRUE(holds(out, 1));
  update.get();
}

TEST_F(Shares, AReaderPastThePatienceIsRevoked) {
  Trainer top(volume, 0, {.patience = Seconds(0)});
  Trainer bottom(second, 1);
  top.step(1);
  bottom.step(1);
  try {
    subscription.pull({.read = {.progress = [&](auto, auto) { top.share.retract(); }}});
    ADD_FAILURE() << "the pull succeeded";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::VersionRevoked);
    EXPECT_TRUE(error.partial());
  }
  EXPECT_FALSE(subscription.version());
}

TEST_F(Shares, ACopyStaysReadableWhileTheTrainerGoesOn) {
  Trainer top(volume, 0, {.copy = true});
  Trainer bottom(second, 1, {.copy = true});
  top.step(1);
  bottom.step(1);
  top.step(2);
  EXPECT_EQ(subscription.pull().version, 1);
  EXPECT_TRUE(holds(out, 1));
  bottom.step(2);
  fill(top.part, 99);
  const auto reserved = volume.counters().at("volume_memory_bytes");
  EXPECT_EQ(subscription.pull().version, 2);
  EXPECT_TRUE(holds(out, 2));
  EXPECT_EQ(subscription.pull({.version = 1}).version, 1);
  EXPECT_TRUE(holds(out, 1));
  for (std::uint64_t version = 3; version < 9; ++version) top.step(version);
  EXPECT_EQ(volume.counters().at("volume_memory_bytes"), reserved);
  EXPECT_EQ(client.counters().at("plans_built"), 1);
}

TEST_F(Shares, AFailedUpdateStaysRetracted) {
  const Part part = source_part("w", {8, 4});
  Share share = volume.share("model", {part});
  share.publish(1);
  bool ran = false;
  EXPECT_TRUE(fails_with(kInvalid, {"must rise"}, [&] { share.update(1, [&] { ran = true; }); }));
  EXPECT_FALSE(ran);
  EXPECT_EQ(share.version(), 1);
  const auto diverge = [&] {
    fill(part, 2);
    throw std::range_error("diverged");
  };
  EXPECT_THROW(share.update(2, diverge), std::range_error);
  EXPECT_FALSE(share.version());
  EXPECT_TRUE(times_out({"version 2"}));
}

TEST_F(Shares, CastsOnlyFloatsAndHonoursExceptions) {
  std::vector<float> floats = {7.001F, 7.002F};
  std::vector<std::int64_t> steps = {257};
  const TensorView real = view_of(floats, DType::Float32, {2});
  Share share =
      volume.share("cast",
                   {{"w", real},
                    {"0.router", real},
                    {"1.router", real},
                    {"n", view_of(steps, DType::Int64, {1})}},
                   {.dtype = DType::BFloat16,
                    .dtype_overrides = {{"*.router", std::nullopt}, {"1.router", DType::Float64}}});
  share.publish(1);
  std::vector<std::uint16_t> sevens = {0x40e0, 0x40e0};
  std::vector<double> doubles = {floats[0], floats[1]};
  EXPECT_EQ(bytes_of(client.get("cast/w")), bytes_of(view_of(sevens, DType::BFloat16, {2})));
  EXPECT_EQ(bytes_of(client.get("cast/0.router")), bytes_of(real));
  EXPECT_EQ(bytes_of(client.get("cast/1.router")), bytes_of(view_of(doubles, DType::Float64, {2})));
  EXPECT_EQ(bytes_of(client.get("cast/n")), bytes_of(view_of(steps, DType::Int64, {1})));
}

TEST_F(Shares, StagesHoldTheirOwnKeysAndMissingOnesAreListed) {
  Share first = volume.share("model", {source_part("w", {8, 4})}, {0, 2});
  Share last = second.share("model", {source_part("head", {3})}, {1, 2});
  first.publish(1);
  last.publish(1);
  const std::vector outs = {out, poisoned_part("head", {3}), poisoned_part("x", {1}),
                            poisoned_part("y", {1})};
  EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {"x, y"},
                         [&] { client.subscribe("model", outs).pull(); }));
  EXPECT_TRUE(is_poisoned(out));
  EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {"'x'", "the nearest are 'w', 'head'"},
                         [&] { client.subscribe("model", {outs[2]}).pull(); }));
  const Report report = client.subscribe("model", outs, {.strict = false}).pull();
  EXPECT_EQ(report.missing_keys, (std::vector<std::string>{"x", "y"}));
  EXPECT_TRUE(holds(outs[0], 1) && holds(outs[1], 1) && is_poisoned(outs[2]));
}

TEST_F(Shares, ANewcomersMistakesAreNamed) {
  Share half = volume.share(
      "model", {source_part("w", {8, 4}, rows(0, 4, 4)), source_part("net.bias", {3})});
  EXPECT_TRUE(times_out({"have yet to call publish()"}));
  half.publish(1);
  EXPECT_TRUE(
      fails_with(ErrorCode::Incomplete, {"rank and world_size"}, [&] { subscription.pull(); }));
  for (const char* key : {"bias", "outer.net.bias"}) {
    EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {"'net.bias'", "differ by a prefix"},
                           [&] { client.subscribe("model", {poisoned_part(key, {3})}).pull(); }));
  }
}

TEST_F(Shares, RanksThatClaimTheSameRowsLeaveAGap) {
  const Part top = source_part("w", {8, 4}, rows(0, 4, 4));
  Share first = volume.share("model", {top}, {0, 2});
  Share last = second.share("model", {top}, {1, 2});
  first.publish(1);
  last.publish(1);
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"model/w", "4-7"}, [&] { subscription.pull(); }));
  EXPECT_TRUE(is_poisoned(out));
}

TEST_F(Shares, StorageThatMovedIsBoundAnew) {
  for (const bool copy : {false, true}) {
    Part source;
    Part destination;
    const auto reallocate = [&](std::uint64_t version) {
      source = source_part("w", {8, 4}, {}, version);
      destination = poisoned_part("w", {8, 4});
    };
    reallocate(0);
    Share share = volume.share("model", [&] { return std::vector{source}; }, {.copy = copy});
    Subscription moving = client.subscribe("model", [&] { return std::vector{destination}; });
    for (std::uint64_t version = 1; version < 5; ++version) {
      share.update(version, [&] { reallocate(version); });
      moving.pull({.min_version = version});
      EXPECT_TRUE(holds(destination, version));
    }
  }
}

TEST_F(Shares, ASnapshotPartIsCopiedAtPublish) {
  Part statistics = source_part("w", {8, 4});
  statistics.snapshot = true;
  Share share = volume.share("model", {statistics});
  share.publish(1);
  fill(statistics, 2);
  subscription.pull();
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Shares, ARestartedJobSupersedesTheOldOneOnceComplete) {
  for (const bool named : {false, true}) {
    const ShareOptions old_run{.run = named ? "old" : ""};
    const ShareOptions new_run{.run = named ? "new" : ""};
    auto old_top = std::make_unique<Trainer>(volume, 0, old_run);
    Trainer old_bottom(second, 1, old_run);
    old_top->step(95);
    old_bottom.step(95);
    EXPECT_EQ(subscription.pull().version, 95);
    old_top.reset();

    Trainer top(volume, 0, new_run, 1000);
    top.step(95);
    EXPECT_TRUE(times_out({"waiting for the trainers"}));
    Trainer bottom(second, 1, new_run, 1000);
    bottom.step(95);
    EXPECT_TRUE(fails_with(kInvalid, {"taken the name over"}, [&] { old_bottom.step(99); }));
    EXPECT_EQ(subscription.pull().version, 95);
    EXPECT_TRUE(holds(out, 1095));
  }
}

TEST_F(Shares, ANewRunWinsWithALowerVersion) {
  Share old_run = volume.share("model", {source_part("w", {8, 4}, {}, 95)});
  old_run.publish(95);
  Share new_run = second.share("model", {source_part("w", {8, 4}, {}, 90)}, {.replace = true});
  EXPECT_EQ(subscription.pull().version, 95);
  new_run.publish(90);
  EXPECT_TRUE(fails_with(kInvalid, {"taken the name over"}, [&] { old_run.publish(96); }));
  EXPECT_EQ(subscription.pull().version, 90);
  EXPECT_TRUE(holds(out, 90));
  new_run.close();
  EXPECT_TRUE(times_out({"newest run has gone"}));
  EXPECT_FALSE(Client(registry.address()).exists("model/w"));
}

TEST_F(Shares, ARestartedNamedRunDoesNotCountOldPulls) {
  Share old_rank = volume.share("model", {source_part("w", {8, 4})}, {.run = "job"});
  old_rank.publish(95);
  subscription.pull();
  Share new_rank = volume.share("model", {source_part("w", {8, 4})}, {.run = "job"});
  old_rank.close();
  new_rank.publish(90);
  EXPECT_TRUE(
      fails_with(ErrorCode::Timeout, {"0 of 1"}, [&] { new_rank.wait_pulled(1, Seconds(0.2)); }));
}

TEST_F(Shares, APublishSurvivesTheRegistrysRestart) {
  const Part part = source_part("w", {8, 4});
  Share share = volume.share("model", {part});
  share.publish(1);
  registry.close();
  share.update(2, [&] { fill(part, 2); });
  const Registry restarted({.listen = registry.address()});
  Client later(restarted.address());
  EXPECT_EQ(later.wait("model/w", Seconds(60)).version, 2);
  EXPECT_TRUE(holds({"", later.get("model/w")}, 2));
}

TEST_F(Shares, AReadOfTwoSharesHoldsNeitherWhileItWaits) {
  const ShareOptions patient{.patience = Seconds(3600)};
  Share actor = volume.share("actor", {source_part("w", {4})}, patient);
  Share critic = volume.share("critic", {source_part("w", {4})}, patient);
  actor.publish(1);
  critic.publish(1);
  critic.retract();
  auto read = client.fetch_async({{"actor/w"}, {"critic/w"}});
  EXPECT_FALSE(read.done(Seconds(0.1)));
  actor.publish(2);
  critic.publish(2);
  const Fetched fetched = read.wait();
  EXPECT_EQ(fetched.values[0].version, 2);
  EXPECT_EQ(fetched.values[1].version, 2);
}

TEST_F(Shares, AnIdleSubscriptionLetsGoOfATrainerThatHasLeft) {
  const auto mappings = [] {
    std::ifstream maps("/proc/self/maps");
    int count = 0;
    for (std::string line; std::getline(maps, line);) {
      if (line.find("memfd:shardwire") != std::string::npos) ++count;
    }
    return count;
  };
  const int before = mappings();
  {
    Share share =
        Volume(registry.address()).share("model", {source_part("w", {8, 4})}, {.copy = true});
    share.publish(1);
    subscription.pull();
    EXPECT_GT(mappings(), before);
  }
  EXPECT_TRUE(eventually([&] { return mappings() == before; }));
}

TEST_F(Shares, RanksThatStartTogetherFormOneRun) {
  std::vector<std::future<Share>> ranks;
  ranks.reserve(8);
  for (int rank = 0; rank < 8; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      Share share = volume.share("model", {source_part("w", {8, 4}, rows(rank, 1, 4))}, {rank, 8});
      share.publish(1);
      return share;
    }));
  }
  subscription.pull({.read = {Seconds(60)}});
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Shares, WaitPulledCountsReadersThatAreOpenAndHoldTheVersion) {
  Share share = volume.share("model", {source_part("w", {8, 4})});
  share.publish(1);
  subscription.pull();
  share.publish(2);
  Client(registry.address()).subscribe("model", {out}).pull();
  Subscription other = client.subscribe("model", {out});
  other.pull();
  share.wait_pulled(1, Seconds(60));
  share.wait_pulled(2, 1, Seconds(60));
  EXPECT_TRUE(
      fails_with(ErrorCode::Timeout, {"1 of 2"}, [&] { share.wait_pulled(2, Seconds(0.2)); }));
  auto pull = subscription.pull_async();
  share.wait_pulled(2, Seconds(60));
}

TEST_F(Shares, SharedNamesAndPutKeysKeepApart) {
  const std::vector parts = {source_part("w", {8, 4})};
  volume.put(source_part("taken/x", {1}));
  EXPECT_TRUE(fails_with(kInvalid, {"taken/"}, [&] { volume.share("taken", parts); }));
  EXPECT_TRUE(fails_with(kInvalid, {"rank"}, [&] { volume.share("model", parts, {2, 2}); }));
  EXPECT_TRUE(fails_with(kInvalid, {"int8"},
                         [&] { volume.share("model", parts, {.dtype = DType::Int8}); }));
  Share share = volume.share("model", parts);
  share.publish(1);
  EXPECT_TRUE(fails_with(kInvalid, {"shared"}, [&] { second.put(source_part("model/x", {1})); }));
  EXPECT_TRUE(fails_with(kInvalid, {"shared"}, [&] { client.delete_key("model/w"); }));
  EXPECT_TRUE(fails_with(kInvalid, {"another"}, [&] { volume.share("model/inner", parts); }));
  EXPECT_EQ(client.fetch({{"model/w"}, {"taken/x"}}).report.useful_bytes, 33 * 4);
  share.close();
  second.put(source_part("model/x", {1}));
  EXPECT_EQ(client.keys("model"), std::vector<std::string>{"model/x"});
}

TEST_F(Shares, AGroupTakesOneVersionFromTrainersThatNeverPause) {
  std::array trainers = {Trainer(volume, 0), Trainer(second, 1)};
  std::vector<std::jthread> running;
  running.reserve(trainers.size());
  for (Trainer& trainer : trainers) {
    running.emplace_back([&trainer](const std::stop_token& stop) {
      for (std::uint64_t version = 1; !stop.stop_requested(); ++version) trainer.step(version);
    });
  }
  Pair group;
  const std::array outs = {poisoned_part("w", {8, 4}, rows(0, 4, 4)), out};
  std::array workers = {client.subscribe("model", {outs[0]}), subscription};
  for (std::uint64_t round = 0, version = 0; round < 30; ++round) {
    auto other = workers[0].pull_async({.min_version = version + 1, .group = group.rank(0)});
    version = workers[1].pull({.min_version = version + 1, .group = group.rank(1)}).version;
    ASSERT_EQ(other.wait().version, version);
    ASSERT_TRUE(holds(outs[0], version) && holds(outs[1], version));
  }
  EXPECT_EQ(volume.counters().at("leases_revoked"), 0);
}

TEST_F(Shares, AGroupFailsTogether) {
  Share share = volume.share("model", {source_part("w", {8, 4})});
  share.publish(1);
  Pair group;
  auto misspelt =
      client.subscribe("model", {poisoned_part("x", {1})}).pull_async({.group = group.rank(0)});
  EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {"rank 0"},
                         [&] { subscription.pull({.group = group.rank(1)}); }));
  EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {"'x'"}, [&] { misspelt.wait(); }));
  auto waiting = subscription.pull_async({.group = group.rank(1)});
  Subscription closed = client.subscribe("model", {out});
  closed.close();
  EXPECT_TRUE(fails_with(kInvalid, {"closed"}, [&] { closed.pull({.group = group.rank(0)}); }));
  EXPECT_TRUE(fails_with(kInvalid, {"rank 0"}, [&] { waiting.wait(); }));
  EXPECT_TRUE(is_poisoned(out));
}

}  // namespace
}  // namespace shardwire::test
