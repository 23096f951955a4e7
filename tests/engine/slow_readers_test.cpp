#include <list>

#include "tests/engine/changing_model.hpp"
#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

/// A worker that stops within its pull, and so keeps its lease.
class StuckWorker {
 public:
  StuckWorker(const std::string& registry, const ChangingModel& model)
      : expected_(model),
        parts_(model.parts("1:R", 0)),
        policy_(Client(registry).subscribe("model", parts_)),
        pull_(policy_.pull_async({.read = {.progress = [this](auto, auto) {
                                    is_stuck_ = true;
                                    eventually([&] { return resumed_.load(); });
                                  }}})) {
    EXPECT_TRUE(eventually([&] { return is_stuck_.load(); }));
  }

  std::uint64_t finish() {
    resumed_ = true;
    const std::uint64_t version = pull_.wait().version;
    EXPECT_TRUE(expected_.is_in(parts_));
    return version;
  }

 private:
  std::atomic<bool> is_stuck_ = false;
  std::atomic<bool> resumed_ = false;
  ChangingModel expected_;
  std::vector<Part> parts_;
  Subscription policy_;
  Handle<Report> pull_;
};

class SlowReaders : public Cluster {
 public:
  /// Each is read by a worker that keeps up.
  void steps(Trainers& trainers, int count) {
    for (int step = 0; step < count; ++step) {
      model.step(0.02);
      trainers.publish();
      EXPECT_EQ(quick.pull({.read = {.verify = true}}).version, trainers.version);
      EXPECT_TRUE(model.is_in(parts));
      // Its release is on the way, and would make the next publish look for another buffer.
      EXPECT_TRUE(
          eventually([&] { return trainers.volumes[0].counters().at("leases") <= stuck.size(); }));
    }
  }

  ChangingModel model{2, {256, 512}};
  std::vector<Part> parts = model.parts("1:R", 0);
  Subscription quick = client.subscribe("model", parts);
  std::list<StuckWorker> stuck;
};

TEST_F(SlowReaders, KeepTheirSnapshotsWhileTheTrainerGoesOn) {
  Trainers trainers(registry.address(), model, "1:R", {.copy = true, .delta = true});
  const auto memory = [&] { return trainers.volumes[0].counters().at("volume_memory_bytes"); };
  steps(trainers, 3);
  const std::uint64_t two_snapshots = memory();
  for (int worker = 0; worker < 2; ++worker) {
    stuck.emplace_back(registry.address(), model);
    steps(trainers, 4);
    EXPECT_EQ(memory() - two_snapshots, 2 * 256 * 512 * 2);
  }
  EXPECT_EQ(quick.explain().find("direct"), std::string::npos);
  EXPECT_EQ(stuck.front().finish(), 4);
  EXPECT_EQ(stuck.back().finish(), 8);
  EXPECT_EQ(trainers.volumes[0].counters().at("leases_revoked"), 0);
}

TEST_F(SlowReaders, TheOldestIsRevokedWhenAllSnapshotsAreHeldPastThePatience) {
  Trainers trainers(registry.address(), model, "1:R",
                    {.copy = true, .patience = Seconds(1), .max_snapshots = 2});
  for (int worker = 0; worker < 2; ++worker) {
    stuck.emplace_back(registry.address(), model);
    steps(trainers, 2);
  }
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {}, [&] { stuck.front().finish(); }));
  EXPECT_EQ(stuck.back().finish(), 3);
  EXPECT_TRUE(fails_with(kInvalid, {"max_snapshots must be from 2 to 16"},
                         [&] { volume.share("other", parts, {.max_snapshots = 1}); }));
}

TEST_F(SlowReaders, AShareThatIsMostlyCastStaysReadableDuringAStep) {
  std::vector<float> weight(64, 1);
  std::vector<std::int32_t> count = {1};
  Share share = volume.share("cast",
                             {{"weight", view_of(weight, DType::Float32, {64})},
                              {"count", view_of(count, DType::Int32, {1})}},
                             {.dtype = DType::Float64});
  share.publish(1);
  std::vector<double> live_weight(64);
  std::vector<std::int32_t> live_count(1);
  Subscription policy =
      client.subscribe("cast", {{"weight", view_of(live_weight, DType::Float64, {64})},
                                {"count", view_of(live_count, DType::Int32, {1})}});
  share.update(2, [&] {
    weight[0] = 2;
    count[0] = 2;
    EXPECT_EQ(policy.pull({.read = {.timeout = Seconds(0), .verify = true}}).version, 1);
  });
  EXPECT_EQ(live_weight[0] + live_count[0], 2);
  policy.pull();
  EXPECT_EQ(live_weight[0] + live_count[0], 4);
}

TEST_F(SlowReaders, TheCastTensorsOfAShareThatIsMostlyInPlaceStayReadable) {
  std::vector<float> cast(4, 1);
  std::vector<double> in_place(64, 1);
  const std::vector<Part> weights = {{"cast", view_of(cast, DType::Float32, {4})},
                                     {"in_place", view_of(in_place, DType::Float64, {64})}};
  // Two replicas, which the reader compares while the rest of them changes.
  std::vector<Share> shares;
  for (const std::int64_t rank : {0, 1}) {
    shares.push_back(volume.share(
        "mixed", weights, {.rank = rank, .world_size = 2, .dtype = DType::Float64, .run = "job"}));
  }
  std::vector<double> live_cast(4);
  std::vector<double> live_rest(64);
  const Part live{"cast", view_of(live_cast, DType::Float64, {4})};
  Subscription some = client.subscribe("mixed", {live});
  Subscription all =
      client.subscribe("mixed", {live, {"in_place", view_of(live_rest, DType::Float64, {64})}});
  const PullOptions now{.read = {.timeout = Seconds(0), .verify = true}, .whole = true};
  for (std::uint64_t version = 1; version <= 2; ++version) {
    for (Share& share : shares) share.publish(version);
    for (Share& share : shares) share.retract();
    cast[0] = static_cast<float>(version + 1);
    in_place[0] = static_cast<double>(version + 1);
    EXPECT_EQ(some.pull(now).version, version);
    EXPECT_EQ(live_cast[0], version);
    EXPECT_EQ(*static_cast<const double*>(client.get("mixed/cast").data), version);
    EXPECT_TRUE(fails_with(ErrorCode::Timeout, {}, [&] { all.pull(now); }));
  }
  Handle<Report> waiting = some.pull_async({.min_version = 3});
  for (Share& share : shares) share.publish(3);
  EXPECT_EQ(waiting.wait().version, 3);
  EXPECT_EQ(all.pull(now).version, 3);
  EXPECT_EQ(live_cast[0] + live_rest[0], 6);
}

TEST_F(SlowReaders, AReaderOfCopiesHoldsUpThePublishButNotTheStep) {
  std::vector<float> cast(4, 1);
  std::vector<double> in_place(64, 1);
  Share share = volume.share("mixed",
                             {{"cast", view_of(cast, DType::Float32, {4})},
                              {"in_place", view_of(in_place, DType::Float64, {64})}},
                             {.dtype = DType::Float64, .patience = Seconds(0)});
  share.publish(1);
  std::vector<double> live(4);
  bool publishes = false;
  const auto step = [&] {
    share.retract();
    cast[0] = 2;
    if (publishes) share.publish(2);
  };
  Subscription policy = client.subscribe("mixed", {{"cast", view_of(live, DType::Float64, {4})}},
                                         {.before_write = step});
  EXPECT_EQ(policy.pull().version, 1);
  EXPECT_EQ(live[0], 1);
  EXPECT_EQ(volume.counters().at("leases_revoked"), 0);
  publishes = true;
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {}, [&] { policy.pull({.whole = true}); }));
}

TEST_F(SlowReaders, ATimeoutNamesTheRanksThatHaveNotPublished) {
  Trainers trainers(registry.address(), model, "4:S(0)", {.world_size = 4});
  trainers.shares[0].publish(2);
  trainers.shares[2].publish(2);
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"version 2", "not published by rank 1, 3"},
                         [&] { quick.pull({.min_version = 2, .read = {.timeout = Seconds(0)}}); }));
}

TEST_F(SlowReaders, AReportNamesTheSourceThatTookLongest) {
  std::array<std::unique_ptr<PeerProcess>, 2> owners;
  for (std::size_t rank = 0; rank < 2; ++rank) {
    owners.at(rank) = std::make_unique<PeerProcess>(registry.address(), "tcp");
    owners.at(rank)->run(fmt::format("share w 64 64 2:S(0) {} copy 30 job", rank));
    owners.at(rank)->run("update 1 1");
  }
  bool freezes = false;
  Subscription policy =
      client.subscribe("model", {poisoned_part("w", {64, 64})}, {.before_write = [&] {
                         if (freezes) owners[1]->freeze();
                       }});
  policy.pull();
  freezes = true;
  const Report report =
      policy.pull({.read = {.progress = [&](auto, auto) { owners[1]->thaw(); }}, .whole = true});
  const std::vector<ShardInfo> shards = client.info("model/w").shards;
  const std::string slow = shards.at(shards.at(0).slice.starts_with("[32:") ? 0 : 1).volume;
  EXPECT_EQ(report.slowest_source, slow);
  const auto traffic = std::ranges::find(report.sources, slow, &SourceTraffic::source);
  EXPECT_DOUBLE_EQ(report.slowest_bytes_per_second, 32 * 64 * 4 / traffic->seconds.count());
  EXPECT_NE(policy.explain().find("slowest source: " + slow + ", at "), std::string::npos);
}

}  // namespace
}  // namespace shardwire::test
