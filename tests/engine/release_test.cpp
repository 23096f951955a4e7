#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

/// A model whose tensor gets new memory each time that it is woken.
struct Offloaded {
  explicit Offloaded(std::uint64_t seed) { wake(seed); }

  void wake(std::uint64_t seed) { parts = {source_part("w", {256, 1024}, {}, seed)}; }
  /// Returns whether that has freed the memory.
  bool offload() {
    const std::weak_ptr<void> memory = parts.at(0).tensor.owner;
    parts.clear();
    return memory.expired();
  }
  PartsProvider provider() {
    return [this] { return parts; };
  }

  std::vector<Part> parts;
};

using Release = Cluster;

TEST_F(Release, AShareLetsGoOfItsMemoryAndKeepsItsRun) {
  const Part out = poisoned_part("w", {256, 1024});
  for (ShareOptions options : {ShareOptions{}, {.copy = true}, {.copy = true, .delta = true}}) {
    options.parts_changed = [] { return false; };
    Offloaded model(1);
    Share share = volume.share("model", model.provider(), options);
    Subscription policy = client.subscribe("model", {out});
    share.release();
    std::string run;
    for (std::uint64_t version = 1; version <= 3; ++version) {
      model.wake(version);
      share.publish(version);
      const Report report = policy.pull({.min_version = version});
      EXPECT_TRUE(holds(out, version));
      EXPECT_EQ(report.run, version == 1 ? run = report.run : run);

      share.release();
      share.release();
      share.retract();
      EXPECT_TRUE(model.offload());
      EXPECT_LT(volume.counters().at("volume_memory_bytes"), out.tensor.num_bytes());
      EXPECT_FALSE(share.restore());
      EXPECT_EQ(share.version(), std::nullopt);
      EXPECT_TRUE(fails_with(ErrorCode::Timeout, {},
                             [&] { policy.pull({.read = {.timeout = Seconds(0)}}); }));
    }
    share.close();
  }
}

TEST_F(Release, APullThatWaitsGetsTheNextVersion) {
  const Part weights = source_part("w", {64, 64}, {}, 1);
  const Part out = poisoned_part("w", {64, 64});
  Share share = volume.share("model", {weights});
  share.publish(1);
  share.release();
  Subscription policy = client.subscribe("model", {out});
  Handle<Report> pull = policy.pull_async();
  EXPECT_TRUE(eventually([&] { return volume.counters().at("leases") == 1; }));
  fill(weights, 2);
  share.publish(2);
  EXPECT_EQ(pull.wait().version, 2);
  EXPECT_TRUE(holds(out, 2));
}

TEST_F(Release, ASubscriptionLetsGoOfItsMemoryAndOfWhatIsStaged) {
  Share share = volume.share("model", {source_part("w", {256, 1024}, {}, 1)});
  share.publish(1);
  for (const bool reshare : {false, true}) {
    Offloaded model(0);
    Subscription policy = client.subscribe(
        "model", model.provider(), {.reshare = reshare, .parts_changed = [] { return false; }});
    for (int turn = 0; turn < 2; ++turn) {
      EXPECT_EQ(policy.pull({.newer = true}).version, 1);
      EXPECT_TRUE(holds(model.parts[0], 1));
      if (turn == 1) policy.stage();
      Handle<Report> waiting = policy.pull_async({.newer = true});

      policy.release();
      EXPECT_TRUE(fails_with(ErrorCode::Cancelled, {}, [&] { waiting.wait(); }));
      EXPECT_TRUE(model.offload());
      EXPECT_EQ(policy.version(), std::nullopt);
      EXPECT_TRUE(fails_with(kInvalid, {"no version is staged"}, [&] { policy.commit(); }));
      EXPECT_TRUE(eventually([&]() -> bool {
        return fails_with(ErrorCode::Timeout, {}, [&] { share.wait_pulled(1, 1, Seconds(0)); });
      }));
      model.wake(0);
    }
    policy.close();
  }
}

TEST_F(Release, WeightsThatOutlastTheSleepAreNotReadAgain) {
  Share share = volume.share("model", {source_part("w", {256, 1024}, {}, 1)});
  share.publish(1);
  const Part out = poisoned_part("w", {256, 1024});
  Subscription policy = client.subscribe("model", {out});
  policy.pull();
  policy.release();
  EXPECT_EQ(policy.pull().wire_bytes, 0);
  policy.release();
  poison(out);
  EXPECT_EQ(policy.pull().version, 1);
  EXPECT_TRUE(holds(out, 1));
}

}  // namespace
}  // namespace shardwire::test
