// Verified reads, and workers that serve each other.
#include <future>

#include "tests/engine/fan_out_fixture.hpp"
#include "tests/support/gpu.hpp"

namespace shardwire::test {
namespace {

class Verify : public Cluster {
 public:
  const Shape shape = {37, 70};
};

TEST_F(Verify, HoldsAcrossLayoutsAndDevices) {
  for (const Storage storage : {Storage::Host, Storage::Gpu}) {
    if (storage == Storage::Gpu && !built_with_gpu()) continue;
    const std::string key = storage == Storage::Host ? "host" : "gpu";
    volume.put(source_part(key, shape, FlatSlice{0, 1001}, 1, storage), {.digest = true});
    second.put(source_part(key, shape, FlatSlice{900, 2590}, 1, storage), {.copy = false});
    for (const AnySlice& slice :
         std::vector<AnySlice>{Whole{}, FlatSlice{3, 2000}, Slice{{5, 5}, {0, 1}},
                               rank_slice("2x2:SS(1,5),S(0)", 2, shape)}) {
      const Part out = poisoned_part(key, shape, slice, storage);
      client.get(out, verified());
      EXPECT_TRUE(holds(out, 1));
    }
  }
  Part transposed = poisoned_part("host", shape);
  transposed.tensor.strides = {1, shape[0]};
  client.get(transposed, verified());
  EXPECT_TRUE(holds(transposed, 1));
}

TEST_F(Verify, CatchesDamageOnTheWay) {
  volume.put(source_part("w", shape));
  const Part out = poisoned_part("w", shape, rank_slice("2:S(1)", 1, shape));
  ReadOptions options = verified();
  options.progress = [&](auto, auto) { static_cast<std::int32_t*>(out.tensor.data)[100] ^= 4; };
  EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {"'w'", "35:70", volume.address()},
                         [&] { client.get(out, options); }));
  client.get(out, verified());
}

TEST_F(Verify, CatchesASourceThatChangedOutsideAnUpdate) {
  // Large enough to be only sampled, and changed where no sample looks.
  const Shape large = {1024, 1024};
  for (const bool digest : {true, false}) {
    const Part source = source_part("w", large);
    Share share = volume.share("model", {source}, {.digest = digest});
    share.publish(1);
    Subscription whole = client.subscribe("model", {poisoned_part("w", large)});
    Subscription part = client.subscribe("model", {poisoned_part("w", large, rows(0, 3, 1024))});
    if (!digest) whole.pull({.read = verified()});
    static_cast<std::int32_t*>(source.tensor.data)[1500] ^= 1;
    EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {"'model/w'"},
                           [&] { whole.pull({.read = verified()}); }));
    EXPECT_FALSE(whole.version());
    EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {"'w' has changed"},
                           [&] { part.pull({.read = verified()}); }));
    share.publish(2);
    EXPECT_EQ(part.pull({.read = verified()}).version, 2);
  }
}

TEST_F(FanOut, PlansAreKeptWhileTheirSourcesStay) {
  Worker first(registry.address());
  Worker next(registry.address());
  const auto plans_to_pull = [&](Worker& worker, std::uint64_t version) {
    const std::uint64_t before = worker.client.counters().at("plans_built");
    const Report report = worker.subscription.pull({.version = version});
    EXPECT_TRUE(worker.has(version));
    return std::pair(worker.client.counters().at("plans_built") - before, from_trainers(report));
  };
  using Cost = std::pair<std::uint64_t, std::uint64_t>;
  step(1);
  EXPECT_EQ(plans_to_pull(first, 1), Cost(1 + kKeys, kModelBytes));
  EXPECT_EQ(plans_to_pull(next, 1), Cost(1 + kKeys, 0));
  step(2);
  EXPECT_EQ(plans_to_pull(first, 2), Cost(0, kModelBytes));
  EXPECT_EQ(plans_to_pull(next, 2), Cost(0, 0));
  step(3);
  EXPECT_EQ(plans_to_pull(next, 3), Cost(kKeys, kModelBytes));
  EXPECT_EQ(plans_to_pull(first, 3), Cost(kKeys, 0));
}

TEST_F(FanOut, TrainersSendTheModelOnceToSixteenWorkers) {
  const std::vector<std::pair<std::string, int>> mixed = {
      {"4:S(1)", 4}, {"3:S(0)", 3}, {"2x2:SS(1,2),S(0)", 4}, {"1:R", 1}, {"2:S(1)", 2}};
  std::uint64_t version = 0;
  for (const auto& layouts : {decltype(mixed){{"1:R", 1}}, mixed}) {
    std::vector<Worker> workers;
    workers.reserve(16);
    for (int i = 0; i < 16; ++i) {
      const auto& [layout, ranks] = layouts[i % layouts.size()];
      workers.emplace_back(registry.address(), layout, i % ranks);
    }
    for (const bool verify : {false, true}) {
      std::vector<Handle<Report>> pulls;
      pulls.reserve(workers.size());
      ++version;
      for (Worker& worker : workers) {
        pulls.push_back(
            worker.subscription.pull_async({.min_version = version, .read = {.verify = verify}}));
      }
      step(version);
      std::uint64_t sent = 0;
      for (auto& pull : pulls) sent += from_trainers(pull.wait());
      EXPECT_GE(sent, kModelBytes);
      EXPECT_LE(sent, 2 * kModelBytes);
      for (const Worker& worker : workers) EXPECT_TRUE(worker.has(version));
      shares[0].wait_pulled(16, Seconds(60));
    }
  }
}

TEST_F(FanOut, AWorkerThatStallsOrFailsHoldsUpNobody) {
  for (const bool fails : {false, true}) {
    const std::uint64_t version = fails ? 2 : 1;
    step(version);
    resume = false;
    dies = fails;
    Worker first(registry.address());
    auto stuck = stall(first);
    Worker next(registry.address(), "1:R", 0, Seconds(fails ? 60 : 0.5));
    const Report report =
        next.subscription.pull({.read = {Seconds(60), [&](auto done, auto) {
                                           if (fails && done > kModelBytes / kKeys / 2)
                                             resume = true;
                                         }}});
    resume = true;
    EXPECT_TRUE(next.has(version));
    EXPECT_GE(report.failovers, 1);
    EXPECT_EQ(report.useful_bytes, kModelBytes);
    // The wave that was unproven there comes from the trainers.
    EXPECT_GE(from_trainers(report), kModelBytes * 3 / 4);
    EXPECT_TRUE(stuck.done(Seconds(60)));
  }
}

TEST_F(FanOut, ALateWorkerJoinsAfterTheTrainersHaveMovedOnOrGone) {
  step(1);
  Worker left(registry.address(), "2:S(1)", 0);
  Worker right(registry.address(), "2:S(1)", 1);
  for (Worker* worker : {&left, &right}) worker->subscription.pull();
  step(2);
  // Waiting for a version that does not come retracts nothing.
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {}, [&] {
    left.subscription.pull({.min_version = 3, .read = {Seconds(0.1)}});
  }));
  Worker late(registry.address(), "2:S(0)", 1);
  EXPECT_EQ(from_trainers(late.subscription.pull({.version = 1})), 0);
  EXPECT_TRUE(late.has(1));

  shares.clear();
  Worker later(registry.address());
  EXPECT_EQ(later.subscription.pull({.read = {Seconds(60)}}).version, 1);
  EXPECT_TRUE(later.has(1));
  EXPECT_EQ(later.subscription.pull({.read = {Seconds(60)}}).wire_bytes, 0);

  // The run starts over under its name, so its version 1 is another.
  start_trainers();
  step(1, 50);
  EXPECT_EQ(from_trainers(later.subscription.pull()), kModelBytes);
  EXPECT_TRUE(later.has(51));
}

TEST_F(FanOut, AWorkerKeepsItsVersionForThoseWhoReadIt) {
  step(1);
  Worker first(registry.address());
  first.subscription.pull();
  Worker slow(registry.address());
  auto reading = stall(slow);
  auto retracting = std::async(std::launch::async, [&] { first.subscription.retract(); });
  EXPECT_EQ(retracting.wait_for(Seconds(0.2)), std::future_status::timeout);
  resume = true;
  EXPECT_EQ(from_trainers(reading.wait()), 0);
  EXPECT_TRUE(slow.has(1));
  retracting.get();
}

TEST_F(FanOut, VerifyingTrustsOnlyWorkersThatVerified) {
  step(1);
  Worker careless(registry.address());
  careless.subscription.pull();
  Worker careful(registry.address());
  EXPECT_EQ(from_trainers(careful.subscription.pull({.read = verified()})), kModelBytes);
  poison(careful.parts[1]);
  Worker last(registry.address());
  EXPECT_EQ(from_trainers(last.subscription.pull({.read = verified()})), kModelBytes);
  EXPECT_TRUE(last.has(1));
  careful.subscription.pull({.read = verified()});
  EXPECT_TRUE(careful.has(1));
}

}  // namespace
}  // namespace shardwire::test
