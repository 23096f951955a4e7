// `stage` and `commit`.
#include <barrier>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "tests/engine/changing_model.hpp"
#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

class Commit : public Cluster {
 public:
  void step() {
    old = model;
    model.step(1);
    trainers.publish();
  }

  ChangingModel model{4, {32, 64}};
  ChangingModel old = model;
  Trainers trainers{registry.address(), model, "2:S(0)", {.world_size = 2}};
  std::vector<Part> parts = model.parts("2:S(1)", 0);
};

TEST_F(Commit, AStageEndsItsLeasesAndCountsAsPulled) {
  Subscription policy = client.subscribe("model", parts);
  EXPECT_TRUE(fails_with(kInvalid, {"cannot commit 'model'", "no version is staged"},
                         [&] { policy.commit(); }));
  EXPECT_EQ(policy.stage().version, 1);
  EXPECT_FALSE(policy.version());
  trainers.shares[0].wait_pulled(1);
  EXPECT_TRUE(eventually([&] { return trainers.volumes[0].counters().at("leases") == 0; }));
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"cannot stage", "not published by rank 0, 1"},
                         [&] { policy.stage({.read = {.timeout = Seconds(0)}, .newer = true}); }));
  step();
  EXPECT_EQ(policy.commit(), 1);
  EXPECT_TRUE(old.is_in(parts));
  EXPECT_TRUE(fails_with(kInvalid, {"no version is staged"}, [&] { policy.commit(); }));
  EXPECT_EQ(policy.stage({.version = 2}).version, 2);
  EXPECT_EQ(policy.stage().wire_bytes, 0);
}

TEST_F(Commit, AFailedOrCancelledStageLeavesTheOldWeightsWhole) {
  Subscription policy = client.subscribe("model", parts);
  policy.pull();
  policy.stage();
  step();
  try {
    policy.stage({.read = {.progress = [](auto, auto) { throw Error(kInvalid, "stop"); }}});
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_FALSE(error.partial());
  }
  EXPECT_TRUE(fails_with(kInvalid, {"no version is staged"}, [&] { policy.commit(); }));
  const auto leases = [&] { return trainers.volumes[0].counters().at("leases"); };
  ASSERT_TRUE(eventually([&] { return leases() == 0; }));
  auto waiting = policy.stage_async({.min_version = 9});
  ASSERT_TRUE(eventually([&] { return leases() == 1; }));
  EXPECT_TRUE(fails_with(kInvalid, {"in progress"}, [&] { policy.commit(); }));
  waiting.cancel();
  EXPECT_EQ(policy.version(), 1);
  EXPECT_TRUE(old.is_in(parts));
}

TEST_F(Commit, APullDropsTheStagedVersion) {
  Subscription policy = client.subscribe("model", parts, {.reshare = true});
  policy.stage();
  EXPECT_GT(policy.pull().wire_bytes, 0);
  EXPECT_TRUE(model.is_in(parts));
  policy.stage();
  step();
  policy.pull();
  EXPECT_FALSE(policy.staged_version());
  EXPECT_TRUE(fails_with(kInvalid, {"no version is staged"}, [&] { policy.commit(); }));
  EXPECT_TRUE(model.is_in(parts));
}

TEST_F(Commit, SoDoesOneThatOnlyAnotherRankOfItsGroupFails) {
  Subscription policy = client.subscribe("model", parts, {.reshare = true});
  policy.stage();
  step();
  const AllGather fails_at_the_end = [&](const std::vector<std::int64_t>& mine) {
    if (model.is_in(parts)) throw Error(ErrorCode::PeerLost, "a rank has gone");
    return mine;
  };
  EXPECT_TRUE(
      fails_with(ErrorCode::PeerLost, {}, [&] { policy.pull({.group = fails_at_the_end}); }));
  EXPECT_FALSE(policy.staged_version());
}

TEST_F(Commit, FollowsDestinationsThatMoveAndRefusesOthers) {
  Subscription policy = client.subscribe("model", [&] { return parts; });
  policy.stage();
  parts = model.parts("2:S(1)", 0);
  policy.commit();
  EXPECT_TRUE(model.is_in(parts));
  policy.stage();
  parts = model.parts("2:S(1)", 1);
  EXPECT_TRUE(fails_with(kInvalid, {"stage again"}, [&] { policy.commit(); }));
  policy.stage();
  policy.commit();
  EXPECT_TRUE(model.is_in(parts));
}

TEST_F(Commit, RefusesDestinationsThatWereUntiedSince) {
  parts.push_back(parts[0]);
  Subscription policy = client.subscribe("model", [&] { return parts; });
  policy.stage();
  parts.back() = model.parts("2:S(1)", 0).front();
  EXPECT_TRUE(fails_with(kInvalid, {"stage again"}, [&] { policy.commit(); }));
}

TEST_F(Commit, CastsSplitsTiesAndLoadsAsAPullDoes) {
  std::vector<std::string> calls;
  const auto subscribe = [&](std::vector<Part>& into, std::vector<std::byte>& loaded) {
    into = {{"0", allocate_tensor({32, 64}, DType::Float32)},
            {"1", allocate_tensor({16, 2, 64}, DType::BFloat16), Slice{{0, 0}, {32, 64}}},
            {.key = "2", .staged = true},
            {.key = "3", .staged = true},
            {"absent", allocate_tensor({2}, DType::Int32)}};
    into[1].tensor.strides = {64, 1024, 1};
    into.push_back(into[0]);
    const auto load = [&](const std::vector<Part>& group) {
      calls.push_back("load " + std::to_string(group.size()));
      for (const Part& part : group)
        std::ranges::copy(bytes_of(part.tensor), std::back_inserter(loaded));
    };
    return client.subscribe("model", into,
                            {.strict = false,
                             .before_write = [&] { calls.emplace_back("before"); },
                             .cast = true,
                             .load = load,
                             .staging_bytes = 8 * kKiB,
                             .on_agreed = [&](const auto&) { calls.emplace_back("agreed"); }});
  };
  std::vector<Part> pulled;
  std::array<std::vector<std::byte>, 2> loaded;
  subscribe(pulled, loaded[0]).pull();
  calls.clear();
  Subscription policy = subscribe(parts, loaded[1]);
  EXPECT_EQ(policy.stage().missing_keys, std::vector<std::string>{"absent"});
  EXPECT_TRUE(calls.empty());
  policy.commit();
  EXPECT_EQ(calls, (std::vector<std::string>{"agreed", "before", "load 2"}));
  EXPECT_EQ(loaded[0], loaded[1]);
  for (const std::size_t i : {0, 1})
    EXPECT_EQ(bytes_of(parts[i].tensor), bytes_of(pulled[i].tensor));
}

TEST_F(Commit, AWrongDestinationIsRefusedByTheStage) {
  parts[1].tensor.dtype = DType::Float16;
  EXPECT_TRUE(fails_with(kInvalid, {"'model/1'", "float16"},
                         [&] { client.subscribe("model", parts).stage(); }));
}

TEST_F(Commit, OneThatFailsHalfWayHoldsNoVersionAndCanBeRepeated) {
  bool fails = false;
  parts[3] = {.key = "3", .staged = true};
  const auto load = [&](const std::vector<Part>& group) {
    EXPECT_TRUE(model.is_in({{"3", group[0].tensor, rank_slice("1:R", 0, {32, 64})}}));
    ChangingModel::flip_a_bit(group[0], 0);
    if (std::exchange(fails, !fails)) throw std::range_error("");
  };
  Subscription policy = client.subscribe("model", parts, {.load = load});
  policy.pull();
  step();
  policy.stage();
  EXPECT_THROW(policy.commit(), std::exception);
  EXPECT_FALSE(policy.version());
  EXPECT_EQ(policy.commit(), 2);
  EXPECT_TRUE(model.is_in({parts.begin(), parts.end() - 1}));
}

TEST_F(Commit, TooLittleRoomIsAnErrorBeforeAByteMoves) {
  // A source that repeats one element takes no memory.
  Part huge{"w", allocate_tensor({1}, DType::Int32)};
  huge.tensor.shape = {std::int64_t{1} << 42};
  huge.tensor.strides = {0};
  Share share = volume.share("huge", {huge});
  share.publish(1);
  Subscription policy = client.subscribe("huge", {{.key = "w", .staged = true}},
                                         {.load = [](const auto&) { ADD_FAILURE(); }});
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"the staged copy needs 16.00 TiB", "free"},
                         [&] { policy.stage(); }));
  EXPECT_EQ(volume.counters().at("leases_granted"), 0);
}

TEST_F(Commit, AGroupStagesOneVersionOrNone) {
  std::barrier met(2);
  std::array<std::vector<std::int64_t>, 2> votes;
  const auto stage = [&](Subscription& policy, std::size_t rank, bool fails) {
    PullOptions options{.group = [&, rank](const std::vector<std::int64_t>& mine) {
      votes.at(rank) = mine;
      met.arrive_and_wait();
      std::vector<std::int64_t> all = votes[0];
      all.insert(all.end(), votes[1].begin(), votes[1].end());
      met.arrive_and_wait();
      return all;
    }};
    if (fails) options.read.progress = [](auto, auto) { throw Error(kInvalid, "stop"); };
    return policy.stage_async(options);
  };
  Subscription left = client.subscribe("model", parts);
  Subscription right = client.subscribe("model", model.parts("2:S(1)", 1));
  for (const bool fails : {true, false}) {
    step();
    std::array both = {stage(left, 0, false), stage(right, 1, fails)};
    for (auto& handle : both) EXPECT_EQ(attempt([&] { handle.wait(); }) != nullptr, fails);
    EXPECT_EQ(left.staged_version(), fails ? std::nullopt : std::optional(trainers.version));
    EXPECT_EQ(right.staged_version(), left.staged_version());
  }
}

}  // namespace
}  // namespace shardwire::test
