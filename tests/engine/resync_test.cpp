// Deltas and staging on every transport, through a reshard from rows to columns.
#include "tests/engine/changing_model.hpp"

namespace shardwire::test {
namespace {

class Resync : public OverTransport {
 public:
  Trainers start_trainers(bool delta) {
    TransportOptions options{.transports = {transport()}};
    if (!device("rxe0").empty()) options.devices = {device("rxe0")};
    return {registry.address(),
            model,
            "2:S(0)",
            {.world_size = 2, .copy = memory() == "copy", .delta = delta},
            options,
            GetParam().source};
  }

  ChangingModel model{3, {50, 404}};
  const PullOptions verified{.read = {.verify = true}};
};

TEST_P(Resync, ADeltaIsExactAndCostsWhatHasChanged) {
  Trainers trainers = start_trainers(true);
  const std::vector<Part> parts = model.parts("2:S(1)", 1, GetParam().destination);
  Subscription policy = make_client().subscribe("model", parts);
  EXPECT_NE(policy.pull().method, "delta");
  for (const auto& [changed, most] : {std::pair(0.02, 0.06), {0, 0}, {1, 1}, {0.3, 0.7}}) {
    model.step(changed);
    trainers.publish();
    const Report report = policy.pull(verified);
    EXPECT_TRUE(model.is_in(parts)) << changed;
    EXPECT_EQ(report.method, "delta");
    EXPECT_EQ(report.transport, transport());
    EXPECT_EQ(report.useful_bytes, 3 * 50 * 202 * 2);
    EXPECT_LE(wire_share(report), most) << changed;
  }

  ChangingModel::flip_a_bit(parts[1], 777);
  model.step(0.02);
  trainers.publish();
  // Only the rank that has those rows sends all of its own.
  EXPECT_NEAR(wire_share(policy.pull()), 0.55, 0.05);
  EXPECT_TRUE(model.is_in(parts));
}

TEST_P(Resync, PullingTheVersionThatIsHeldMovesOnlyWhatDiffers) {
  const Trainers trainers = start_trainers(false);
  const std::vector<Part> parts = model.parts("2:S(1)", 0, GetParam().destination);
  Subscription policy = make_client().subscribe("model", parts);
  const Report first = policy.pull();
  for (int again = 0; again < 2; ++again) {
    const Report report = policy.pull();
    EXPECT_EQ(report.wire_bytes, 0);
    EXPECT_EQ(report.transport, "none");
    EXPECT_EQ(policy.version(), 1);
  }
  ChangingModel::flip_a_bit(parts[2], 20'001);
  EXPECT_EQ(policy.pull().wire_bytes, first.useful_bytes / 2);
  EXPECT_TRUE(model.is_in(parts));
  EXPECT_EQ(policy.pull({.whole = true}).method, first.method);
}

TEST_P(Resync, AStagedVersionGoesLiveOnlyWithItsCommit) {
  std::optional trainers = start_trainers(true);
  const std::vector<Part> parts = model.parts("2:S(1)", 1, GetParam().destination);
  Subscription policy = make_client().subscribe("model", parts);
  policy.pull();
  for (const StageMemory memory :
       {StageMemory::Device, StageMemory::Device, StageMemory::Pinned, StageMemory::Host}) {
    const ChangingModel old = model;
    model.step(0.02);
    trainers->publish();
    const std::uint64_t version = trainers->version;
    EXPECT_LE(wire_share(policy.stage_async(verified, memory).wait()), 0.06);
    EXPECT_TRUE(old.is_in(parts));
    EXPECT_EQ(policy.version(), version - 1);
    EXPECT_EQ(policy.staged_version(), version);
    ChangingModel::flip_a_bit(parts[0], 5);
    if (memory == StageMemory::Host) {
      trainers.reset();
      registry.close();
    }
    EXPECT_EQ(policy.commit(), version);
    EXPECT_TRUE(model.is_in(parts));
    EXPECT_EQ(policy.version(), version);
    EXPECT_FALSE(policy.staged_version());
  }
}

INSTANTIATE_TEST_SUITE_P(All, Resync, ::testing::ValuesIn(all_ways()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace shardwire::test
