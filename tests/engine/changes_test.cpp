// Memory that changes while it is being read.
#include "tests/engine/fan_out_fixture.hpp"

namespace shardwire::test {
namespace {

// NOLINTNEXTLINE(misc-multiple-inheritance): GoogleTest's way to give a fixture parameters.
class Changes : public Cluster, public ::testing::WithParamInterface<std::int64_t> {
 public:
  const Shape shape = {GetParam(), 1024};
  const Part part = source_part("w", shape);
  const Part out = poisoned_part("w", shape);
};

TEST_P(Changes, OneDuringTheReadFailsIt) {
  Share share = volume.share("model", {part});
  share.publish(1);
  Subscription subscription = client.subscribe("model", {out});
  EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {"'w' was changed", "rank 0", "version 1"}, [&] {
    subscription.pull({.read = {.progress = [&](auto, auto) { fill(part, 2); }}});
  }));
  EXPECT_FALSE(subscription.version());

  // Changing it back does not help: some reader may have seen the change.
  fill(part, 1);
  EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {"'w'"}, [&] { subscription.pull(); }));
  share.publish(2);
  subscription.pull();
  EXPECT_TRUE(holds(out, 1));
}

TEST_P(Changes, AFailedUpdateRestoresOnlyWhatIsUnchanged) {
  Share share = volume.share("model", {part}, {.digest = true});
  share.publish(1);
  const auto diverge = [] { throw std::range_error("diverged"); };
  EXPECT_THROW(share.update(2, diverge), std::range_error);
  EXPECT_EQ(client.subscribe("model", {out}).pull().version, 1);

  share.retract();
  ++static_cast<std::int32_t*>(part.tensor.data)[1500];
  EXPECT_FALSE(share.restore());
  EXPECT_FALSE(share.version());
}

// Digested whole, and sampled.
INSTANTIATE_TEST_SUITE_P(Rows, Changes, ::testing::Values(2, 1024));

TEST_F(FanOut, APeerTurnsToTheTrainersWhenAWorkerChangesMidRead) {
  step(1);
  Worker first(registry.address());
  first.subscription.pull();
  Worker next(registry.address());
  const auto damage = [&](auto, auto) {
    for (const Part& part : first.parts) poison(part);
  };
  EXPECT_GE(next.subscription.pull({.read = {.progress = damage}}).failovers, 1);
  EXPECT_TRUE(next.has(1));
}

}  // namespace
}  // namespace shardwire::test
