// Choosing between verbs and tcp, on the strict double.

#include "tests/engine/cluster.hpp"
#include "tests/verbs/double/nic.hpp"

namespace shardwire::test {
namespace {

class Fallback : public ::testing::Test {
 public:
  void SetUp() override { nic::install({nic::roce_device("mlx5_0", 1)}); }
  void TearDown() override {
    nic::behave({});
    EXPECT_EQ(nic::census().violations, std::vector<std::string>{});
  }

  Client client_over(std::vector<std::string> transports, Method method = Method::Auto) const {
    return Client(registry.address(), {{.transports = std::move(transports)}, method});
  }

  Registry registry;
};

TEST_F(Fallback, VerbsIsTriedAgainOnceItsPortIsBack) {
  Share share = Volume(registry.address()).share("model", {source_part("w", {64, 64})});
  share.publish(1);
  const Part out = poisoned_part("w", {64, 64});
  Subscription either = client_over({"verbs", "tcp"}).subscribe("model", {out});
  Subscription verbs_only = client_over({"verbs"}).subscribe("model", {out});
  nic::set_port_state("mlx5_0", IBV_PORT_DOWN);
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"down"}, [&] { verbs_only.pull(); }));
  EXPECT_EQ(either.pull().transport, "tcp");
  nic::set_port_state("mlx5_0", IBV_PORT_ACTIVE);
  EXPECT_EQ(verbs_only.pull().transport, "verbs");
  EXPECT_TRUE(eventually([&] { return either.pull({.whole = true}).transport == "verbs"; }));
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Fallback, SourcesAreProbedTogetherAndBeforeAnyIsLeased) {
  constexpr std::int64_t kRanks = 8;
  nic::install({nic::roce_device("owner", 1), nic::roce_device("reader", 2)});
  std::vector<Volume> volumes;
  std::vector<Share> shares;
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    const Part row = source_part("w", {kRanks, 4}, rows(rank, 1, 4));
    volumes.emplace_back(registry.address(), VolumeOptions{{.devices = {"owner"}}});
    shares.push_back(volumes.back().share("model", {row}, {.rank = rank, .world_size = kRanks}));
    shares.back().publish(1);
  }
  nic::set_network("reader", 99);
  nic::behave({.retry_time = std::chrono::hours(1)});
  const Part out = poisoned_part("w", {kRanks, 4});
  Client client(registry.address(), {{.transports = {"verbs", "tcp"}, .devices = {"reader"}}});
  Subscription subscription = client.subscribe("model", {out});
  auto pull = subscription.pull_async();
  EXPECT_TRUE(eventually([] { return nic::census().most_unanswered >= kRanks; }));
  for (const Volume& volume : volumes) EXPECT_EQ(volume.counters().at("leases_granted"), 0);
  EXPECT_EQ(pull.wait().transport, "tcp");
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Fallback, MemoryThatCannotBeRegisteredMovesTheReadToTcp) {
  const Shape shape = {1024, 1024};
  const Part out = poisoned_part("w", shape, rank_slice("2:S(1)", 1, shape));
  for (const Method method : {Method::Pack, Method::Span}) {
    Share share = Volume(registry.address()).share("model", {source_part("w", shape)});
    share.publish(1);
    // Each registration in turn is the first to fail: the probe, the destination, then the slots.
    for (int registrations = 0; registrations < 8; ++registrations) {
      poison(out);
      Client client = client_over({"verbs", "tcp"}, method);
      nic::inject(nic::Call::RegisterMemory, registrations, ENOMEM, 1000);
      const Report report = client.get_batch({{"model/w", out.tensor, out.slice}});
      ASSERT_TRUE(holds(out, 1)) << to_string(method) << registrations;
      if (registrations == 0) {
        EXPECT_EQ(report.transport, "tcp");
      }
      nic::inject(nic::Call::RegisterMemory, 0, 0, 0);
    }
  }
}

TEST_F(Fallback, AWriteIsOneSidedUntilItsPortGoesDown) {
  const EndpointOptions options{{.transports = {"verbs", "tcp"}}};
  Endpoint owner(options);
  Endpoint writer(options);
  const Part source = source_part("w", {64, 64});
  const Part out = poisoned_part("w", {64, 64});
  const std::int64_t size = out.tensor.num_bytes();
  const Region target = owner.register_memory(out.tensor.data, size, {.writable = true});
  Batch write = writer.prepare_write(writer.register_memory(source.tensor.data, size),
                                     writer.import_region(target.descriptor()), {{0, 0, size}});
  EXPECT_EQ(write.run().transport, "verbs");
  EXPECT_EQ(owner.counters().at("peers"), 0) << "the owner had to fetch the bytes";
  nic::set_port_state("mlx5_0", IBV_PORT_DOWN);
  poison(out);
  EXPECT_EQ(write.run({.notify = "done"}).transport, "tcp");
  EXPECT_TRUE(holds(out, 1));
  EXPECT_EQ(owner.notifications().size(), 1);
}

TEST_F(Fallback, AFailedDestinationIsRegisteredOnce) {
  std::vector<Part> parts;
  std::vector<Part> outs;
  const Part parent = poisoned_part("parent", {50, 4});
  for (std::int64_t i = 0; i < 50; ++i) {
    parts.push_back(source_part(std::to_string(i), {4}));
    outs.push_back({std::to_string(i),
                    {static_cast<std::int32_t*>(parent.tensor.data) + (4 * i), DType::Int32, {4}}});
  }
  Volume volume(registry.address());
  volume.put_batch(parts);
  Client client = client_over({"verbs", "tcp"}, Method::Direct);
  EXPECT_EQ(client.get_batch(outs).transport, "verbs");
  // Only one attempt fails, so a second would succeed and move some keys to verbs.
  nic::inject(nic::Call::RegisterMemory, 0, EFAULT);
  EXPECT_EQ(client.get_batch(outs).transport, "tcp");
  EXPECT_TRUE(holds(outs.back(), 1));
}

}  // namespace
}  // namespace shardwire::test
