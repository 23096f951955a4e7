// Resharing together with the other features, and among workers that have failed.
#include "tests/engine/fan_out_fixture.hpp"
#include "tests/engine/pair.hpp"

namespace shardwire::test {
namespace {

class Resharing : public FanOut {};

TEST_F(Resharing, AWorkerThatWasSilentIsStillALastResort) {
  step(1);
  Worker first(registry.address());
  auto stuck = stall(first);
  Worker next(registry.address(), "1:R", 0, Seconds(0.5));
  EXPECT_GE(next.subscription.pull().failovers, 1);
  resume = true;
  stuck.wait();

  const auto pull_anew = [&] {
    next.subscription.retract();
    for (const Part& part : next.parts) poison(part);
    return next.subscription.pull({.read = {Seconds(20)}});
  };
  EXPECT_EQ(from_trainers(pull_anew()), kModelBytes);
  shares.clear();
  EXPECT_EQ(pull_anew().useful_bytes, kModelBytes);
  EXPECT_TRUE(next.has(1));
}

TEST_F(Resharing, DamageThatOnlyADigestSeesFailsOnePullOnly) {
  const Shape shape = {1024, 1024};
  Share share = volume.share("large", {source_part("w", shape)});
  share.publish(1);
  const Part held = poisoned_part("w", shape);
  Subscription damaged = client.subscribe("large", {held}, {.reshare = true});
  damaged.pull({.read = verified()});
  static_cast<std::int32_t*>(held.tensor.data)[1500] ^= 1;
  // The worker finds the damage itself only when it is asked for part of a shard.
  for (const char* layout : {"1:R", "2:S(1)"}) {
    const Part out = poisoned_part("w", shape, rank_slice(layout, 0, shape));
    Subscription next = Client(registry.address()).subscribe("large", {out}, {.reshare = true});
    EXPECT_TRUE(
        fails_with(ErrorCode::VerifyFailed, {"w'"}, [&] { next.pull({.read = verified()}); }));
    next.pull({.read = verified()});
    EXPECT_TRUE(holds(out, 1));
  }
}

TEST_F(Resharing, TiedKeysAreServedAndSealed) {
  const Shape shape = {1024, 1024};
  const Part embedding = source_part("embedding", shape);
  // The same memory as "embedding", and as the lower half of a larger tensor.
  const std::vector<Part> tied = {
      embedding,
      {"head", embedding.tensor, {}, shape},
      {"lower", embedding.tensor, rows(1024, 1024, 1024), Shape{2048, 1024}},
      source_part("lower", {2048, 1024}, rows(0, 1024, 1024))};
  Share share = volume.share("tied", tied);
  share.publish(1);
  const Part held = poisoned_part("embedding", shape);
  std::vector<Part> outs(tied.begin(), tied.end() - 1);
  for (Part& part : outs) part.tensor = held.tensor;
  Subscription holder = client.subscribe("tied", outs, {.reshare = true});
  holder.pull({.read = verified()});
  share.close();

  const auto pull_alone = [&](Part part) {
    part.tensor = blank_tensor(shape);
    Client(registry.address())
        .subscribe("tied", {part}, {.reshare = true})
        .pull({.read = verified()});
    return bytes_of(part.tensor);
  };
  static_cast<std::int32_t*>(held.tensor.data)[1500] ^= 1;
  for (const Part& part : outs) {
    EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {part.key}, [&] { pull_alone(part); }));
  }
  fill(held, 1);
  for (const Part& part : outs) EXPECT_TRUE(pull_alone(part) == bytes_of(embedding.tensor));
}

TEST_F(Resharing, AGroupTakesOneVersionFromTrainersOrWorkers) {
  Pair group;
  const auto pull_together = [&](std::array<Worker, 2>& ranks, std::uint64_t version) {
    auto other = ranks[0].subscription.pull_async({.group = group.rank(0)});
    const Report report = ranks[1].subscription.pull({.group = group.rank(1)});
    EXPECT_TRUE(ranks[0].has(version) && ranks[1].has(version));
    return from_trainers(report) + from_trainers(other.wait());
  };
  const auto make_ranks = [&](const char* layout) {
    return std::array{Worker(registry.address(), layout, 0), Worker(registry.address(), layout, 1)};
  };
  auto early = make_ranks("2:S(1)");
  auto late = make_ranks("2:S(0)");
  step(1);
  EXPECT_EQ(pull_together(early, 1), kModelBytes);
  EXPECT_EQ(pull_together(late, 1), 0);
  step(2);
  pull_together(early, 2);
  shares.clear();
  pull_together(late, 2);
}

TEST_F(Resharing, AProvidersNewStorageIsServed) {
  Worker moving(registry.address());
  moving.subscription =
      moving.client.subscribe("model", [&] { return moving.parts; }, {.reshare = true});
  Worker next(registry.address(), "2:S(1)", 1);
  for (const std::uint64_t version : {1, 2}) {
    step(version);
    for (int moves = 0; moves < 2; ++moves) {
      next.subscription.retract();
      moving.subscription.retract();
      moving.parts = model_parts("1:R", 0);
      moving.subscription.pull();
      EXPECT_TRUE(moving.has(version));
      EXPECT_EQ(from_trainers(next.subscription.pull()), 0);
      EXPECT_TRUE(next.has(version));
    }
  }
}

}  // namespace
}  // namespace shardwire::test
