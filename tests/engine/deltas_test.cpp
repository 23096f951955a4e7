#include <complex>

#include "core/tensor/tensor.hpp"
#include "tests/engine/changing_model.hpp"
#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

class Deltas : public Cluster {
 public:
  Report step_and_pull(Trainers& trainers, Subscription& policy, int steps = 1) {
    for (int step = 0; step < steps; ++step) {
      model.step(0.02);
      trainers.publish();
    }
    return policy.pull();
  }

  ChangingModel model{4, {64, 512}};
};

TEST_F(Deltas, ReachBackFourVersions) {
  Trainers trainers(registry.address(), model, "2:S(0)", {.world_size = 2, .delta = true});
  const std::vector<Part> parts = model.parts("4:S(1)", 2);
  Subscription policy = client.subscribe("model", parts);
  policy.pull();
  for (int behind = 2; behind <= 5; ++behind) {
    const Report report = step_and_pull(trainers, policy, behind);
    EXPECT_TRUE(model.is_in(parts));
    EXPECT_EQ(report.method == "delta", behind <= 4);
    EXPECT_LE(wire_share(report), behind <= 4 ? 0.04 * behind : 1);
  }
}

TEST_F(Deltas, AFrozenTensorCostsNothingBesideOneThatChangesWholly) {
  Trainers trainers(registry.address(), model, "1:R", {.delta = true});
  const std::vector<Part> parts = model.parts("2:S(1)", 0);
  Subscription policy = client.subscribe("model", parts);
  policy.pull();
  model.step(1, 1);
  trainers.publish();
  EXPECT_NEAR(wire_share(policy.pull()), 0.25, 0.005);
  EXPECT_TRUE(model.is_in(parts));
}

TEST_F(Deltas, SpanSeveralSlotsAndTheirListsAreSentOnce) {
  model = ChangingModel(80, {16, 1000});
  Trainers trainers(registry.address(), model, "1:R", {.delta = true});
  const std::vector<Part> parts = model.parts("1:R", 0);
  Subscription policy = client.subscribe("model", parts);
  policy.pull();
  step_and_pull(trainers, policy);
  const Counters before = client.counters();
  ChangingModel::flip_a_bit(parts[3], 99);
  // One slot of the three is read whole.
  EXPECT_NEAR(wire_share(step_and_pull(trainers, policy)), 0.4, 0.05);
  EXPECT_TRUE(model.is_in(parts));
  EXPECT_EQ(client.counters().at("plans_built"), before.at("plans_built"));
  EXPECT_EQ(trainers.volumes[0].counters().at("copy_lists"), 3);
}

TEST_F(Deltas, AreTakenAfterTheCastAndOfAnyTypeAndStrides) {
  constexpr std::int64_t kEdge = 70;
  std::vector<float> weights(kEdge * kEdge, 1);
  std::vector<std::uint8_t> bytes(kEdge * kEdge);
  std::vector<std::complex<double>> complex(kEdge * kEdge);
  std::vector<Part> sources = {{"weights", view_of(weights, DType::Float32, {kEdge, kEdge})},
                               {"bytes", view_of(bytes, DType::UInt8, {kEdge, kEdge})},
                               {"complex", view_of(complex, DType::Complex128, {kEdge, kEdge})}};
  sources[0].tensor.strides = sources[2].tensor.strides = {1, kEdge};
  Share share = volume.share("model", sources, {.dtype = DType::BFloat16, .delta = true});
  share.publish(1);
  const auto destinations = [] {
    std::vector<Part> parts;
    for (const auto& [key, dtype] : {std::pair("weights", DType::BFloat16),
                                     {"bytes", DType::UInt8},
                                     {"complex", DType::Complex128}}) {
      parts.push_back({key, allocate_tensor({61, 33}, dtype), Slice{{3, 7}, {61, 33}}});
    }
    parts[1].tensor.strides = {1, 61};
    return parts;
  };
  const std::vector<Part> parts = destinations();
  Subscription policy = client.subscribe("model", parts);
  policy.pull();

  for (float& weight : weights) weight += 1e-4F;
  share.publish(2);
  EXPECT_EQ(policy.pull().wire_bytes, 0);

  for (std::size_t i = 0; i < weights.size(); i += 37) {
    weights[i] = bytes[i] = 9;
    complex[i].imag(9);
  }
  share.publish(3);
  EXPECT_LT(wire_share(policy.pull()), 0.03);
  const std::vector<Part> whole = destinations();
  client.subscribe("model", whole).pull();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    EXPECT_EQ(bytes_of(parts[i].tensor), bytes_of(whole[i].tensor)) << parts[i].key;
  }
}

TEST_F(Deltas, APublishThatFailedHalfWayLeadsToAWholeRead) {
  std::vector<float> weights(4096, 1);
  Share share = volume.share("model", {{"w", view_of(weights, DType::Float32, {4096})}},
                             {.dtype = DType::Float16, .delta = true});
  share.publish(1);
  std::vector<float> live(4096);
  Subscription policy =
      client.subscribe("model", {{"w", view_of(live, DType::Float32, {4096})}}, {.cast = true});
  policy.pull();
  weights.front() = 2;
  weights.back() = 1e9;
  EXPECT_TRUE(fails_with(kInvalid, {"infinity"}, [&] { share.publish(2); }));
  weights.back() = 1;
  share.publish(3);
  EXPECT_NE(policy.pull().method, "delta");
  EXPECT_EQ(live, weights);
  weights[7] = 3;
  share.publish(4);
  EXPECT_LT(policy.pull().wire_bytes, 8);
  EXPECT_EQ(live, weights);
}

TEST_F(Deltas, ARetryAfterAFailedPullIsADeltaToo) {
  Trainers trainers(registry.address(), model, "2:S(0)", {.world_size = 2, .delta = true});
  const std::vector<Part> parts = model.parts("2:S(1)", 0);
  Subscription policy = client.subscribe("model", parts);
  policy.pull();
  model.step(0.02);
  trainers.publish();
  EXPECT_THROW(policy.pull({.read = {.progress = [](auto, auto) { throw std::range_error(""); }}}),
               std::exception);
  EXPECT_FALSE(policy.version());
  EXPECT_LT(wire_share(step_and_pull(trainers, policy)), 0.08);
  EXPECT_TRUE(model.is_in(parts));
}

TEST_F(Deltas, AReplicaTakesOverWithADeltaOfItsOwn) {
  Trainers trainers(registry.address(), model, "2:R", {.world_size = 2, .delta = true});
  const std::vector<Part> parts = model.parts("2:S(1)", 0);
  Subscription policy = client.subscribe("model", parts);
  policy.pull();
  model.step(0.02);
  trainers.publish();
  const Report report =
      policy.pull({.read = {.progress = [&](auto, auto) { trainers.volumes[0].close(); }}});
  EXPECT_EQ(report.failovers, 1);
  EXPECT_LT(wire_share(report), 0.06);
  EXPECT_TRUE(model.is_in(parts));
}

TEST_F(Deltas, ARestartedJobAndWipedDestinationsGetAPlainRead) {
  std::optional<Trainers> trainers;
  trainers.emplace(registry.address(), model, "1:R", ShareOptions{.delta = true});
  const std::vector<Part> parts = model.parts("1:R", 0);
  Subscription policy = client.subscribe("model", parts);
  policy.pull();
  trainers.reset();
  model.step(0.02);
  trainers.emplace(registry.address(), model, "1:R", ShareOptions{.delta = true});
  EXPECT_EQ(step_and_pull(*trainers, policy).method, "direct");
  EXPECT_TRUE(model.is_in(parts));
  for (const Part& part : parts) std::memset(part.tensor.data, 0, part.tensor.num_bytes());
  EXPECT_EQ(step_and_pull(*trainers, policy).method, "direct");
  EXPECT_TRUE(model.is_in(parts));
}

TEST_F(Deltas, AreNotReadForBytesThatNoMemoryHasKept) {
  Trainers trainers(registry.address(), model, "1:R", {.delta = true});
  for (const std::size_t cast_keys : {1, 4}) {
    std::vector<Part> parts = model.parts("1:R", 0);
    for (std::size_t i = 0; i < cast_keys; ++i) parts[i].tensor.dtype = DType::Float32;
    Subscription policy = client.subscribe("model", parts, {.cast = true, .staging_bytes = 16384});
    policy.pull();
    model.step(0.02);
    trainers.publish();
    EXPECT_NEAR(wire_share(policy.pull()), cast_keys == 1 ? 0.278 : 1, 0.005);
    EXPECT_TRUE(model.is_in({parts.begin() + static_cast<std::ptrdiff_t>(cast_keys), parts.end()}));
    model.step(0.3);
    trainers.publish();
    EXPECT_EQ(wire_share(policy.stage()), 1);
    policy.commit();
    model.step(0.3);
    trainers.publish();
    EXPECT_EQ(wire_share(policy.pull()), 1);
  }
}

TEST_F(Deltas, AWorkerThatResharesChecksWhatItHoldsAgainstTheTrainers) {
  model = ChangingModel(4, {512, 1024});
  const Trainers trainers(registry.address(), model, "1:R", {});
  const std::array parts = {model.parts("1:R", 0), model.parts("1:R", 0)};
  Subscription changed = client.subscribe("model", parts[0], {.reshare = true});
  Subscription right = Client(registry.address()).subscribe("model", parts[1], {.reshare = true});
  changed.pull();
  right.stage();
  right.commit();
  ChangingModel::flip_a_bit(parts[0][2], 777'777);
  EXPECT_EQ(right.pull().wire_bytes, 0);
  EXPECT_TRUE(model.is_in(parts[1]));
  EXPECT_NEAR(wire_share(changed.pull()), 0.25, 0.01);
  EXPECT_TRUE(model.is_in(parts[0]));
  EXPECT_EQ(changed.pull().wire_bytes, 0);
}

TEST_F(Deltas, PassFromWorkerToWorkerWhetherTheyPullOrStage) {
  Trainers trainers(registry.address(), model, "2:S(0)", {.world_size = 2, .delta = true});
  const std::array layouts = {"1:R", "2:S(1)", "4:S(1)"};
  std::vector<std::vector<Part>> parts;
  std::vector<Subscription> workers;
  for (const char* layout : layouts) {
    workers.push_back(
        Client(registry.address())
            .subscribe("model", parts.emplace_back(model.parts(layout, 0)), {.reshare = true}));
    workers.back().pull();
  }
  const auto is_trainer = [&](const SourceTraffic& traffic) {
    return traffic.source == trainers.volumes[0].address() ||
           traffic.source == trainers.volumes[1].address();
  };
  for (int round = 0; round < 6; ++round) {
    model.step(round == 4 ? 1 : 0.02, round == 4 ? 1 : SIZE_MAX);
    trainers.publish();
    // The last falls two behind.
    for (std::size_t i = 0; i < (round == 1 ? 2 : 3); ++i) {
      const Report report = round < 3 ? workers[i].pull() : workers[i].stage();
      if (round >= 3) workers[i].commit();
      EXPECT_TRUE(model.is_in(parts[i]));
      EXPECT_EQ(std::ranges::any_of(report.sources, is_trainer), i == 0);
      EXPECT_LT(wire_share(report), round == 4 ? 0.26 : 0.08) << round << ' ' << i;
    }
  }
}

}  // namespace
}  // namespace shardwire::test
