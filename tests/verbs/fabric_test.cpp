// Opening devices and finding paths.
#include <chrono>
#include <thread>

#include <gmock/gmock.h>

#include "core/limits.hpp"
#include "shardwire/log.hpp"
#include "tests/support/errors.hpp"
#include "tests/verbs/on_double.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::test {
namespace {

using std::chrono::milliseconds;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class VerbsFabric : public OnDouble {
 protected:
  /// Runs several jobs, so that each open lane gets some.
  static void read_some(const Rig& rig) {
    const Source source = rig.publish(8 * kKiB);
    const Buffer target = rig.destination(4 * kKiB);
    for (int job = 0; job < 4; ++job) {
      EXPECT_EQ(rig.read_exactly(source, target, {every_other_run(4, kKiB)}), 4);
    }
  }

  static Cable two_rails(std::uint8_t first_owner_network, std::uint8_t second_owner_network) {
    std::vector devices{nic::roce_device("a0", 1, 0), nic::roce_device("a1", 2, 1),
                        nic::roce_device("b0", 3, 0), nic::roce_device("b1", 4, 1)};
    devices[2].ports[0].network = first_owner_network;
    devices[3].ports[0].network = second_owner_network;
    nic::install(devices);
    return {.reader = {"a0", "a1"}, .owner = {"b0", "b1"}};
  }
};

TEST_F(VerbsFabric, SaysWhyEachPortIsUsedOrNot) {
  std::vector devices{nic::roce_device("efa_0", 1), nic::roce_device("mlx5_0", 2),
                      nic::infiniband_device("mlx5_1", 7), nic::roce_device("mlx5_2", 3)};
  devices[0].vendor = 0x1d0f;
  devices[2].ports.push_back({.state = IBV_PORT_DOWN});
  nic::install(devices);
  nic::inject(nic::Call::OpenDevice, 3, EACCES);
  EXPECT_THAT(verbs::describe_ports({}),
              ElementsAre(HasSubstr("efa_0:1 is not usable: EFA"),
                          HasSubstr("mlx5_0:1 (RoCE v2, 10.0.0.2): GID index 5, MTU 4096"),
                          HasSubstr("mlx5_1:1 (InfiniBand, LID 7)"), HasSubstr("port is down"),
                          HasSubstr("/dev/infiniband")));
  read_some(connected_rig({}));
}

TEST_F(VerbsFabric, ADeviceThatIsNamedMustWork) {
  const auto refuses = [](ErrorCode code, std::string_view word, const std::string& entry) {
    return fails_with(code, {word}, [&] { verbs::make_transport({"mlx5_0", entry}); });
  };
  EXPECT_TRUE(refuses(ErrorCode::Unsupported, "has mlx5_0, mlx5_1", "mlx5_9"));
  EXPECT_TRUE(refuses(ErrorCode::Unsupported, "no port 2", "mlx5_1:2"));
  EXPECT_TRUE(refuses(ErrorCode::Unsupported, "no GID at index 2", "mlx5_1:1:2"));
  EXPECT_TRUE(refuses(ErrorCode::InvalidArgument, "earlier entry", "mlx5_0:1"));
  nic::install({});
  EXPECT_TRUE(refuses(ErrorCode::Unsupported, "no RDMA device", "mlx5_1"));
}

TEST_F(VerbsFabric, SettingsReachTheQueuePair) {
  read_some(connected_rig({.reader = {"mlx5_0:1:4:tc=106:sl=3:pkey=1"}, .owner = {"mlx5_1:1:4"}}));
  const ibv_ah_attr route = nic::census().last_route;
  EXPECT_EQ(route.grh.sgid_index, 4);
  EXPECT_EQ(route.grh.traffic_class, 106);
  EXPECT_EQ(route.sl, 3);
  EXPECT_EQ(nic::census().last_ack_timeout, 17);
  EXPECT_EQ(nic::census().last_retries, 6);
  read_some(connected_rig({.reader = {"mlx5_0:timeout=20:retries=3"}, .owner = {"mlx5_1"}}));
  EXPECT_EQ(nic::census().last_ack_timeout, 20);
  EXPECT_EQ(nic::census().last_retries, 3);
}

TEST_F(VerbsFabric, InfiniBandRoutesByLidAndGloballyOnlyWhereItMust) {
  std::vector devices{nic::infiniband_device("home", 1), nic::infiniband_device("near", 2),
                      nic::infiniband_device("far", 3, 9), nic::infiniband_device("virtual", 4)};
  devices[3].ports[0].needs_global_route = true;
  nic::install(devices);
  for (const nic::DeviceSpec& owner : devices) {
    read_some(connected_rig({.reader = {"home"}, .owner = {owner.name}}));
    EXPECT_EQ(nic::census().last_route.dlid, owner.ports[0].lid);
    EXPECT_EQ(nic::census().last_route.is_global, owner.ports[0].lid > 2) << owner.name;
  }
}

TEST_F(VerbsFabric, UnlikeFabricsAreUnsupported) {
  nic::install({nic::roce_device("mlx5_0", 1), nic::infiniband_device("mlx5_1", 2)});
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"owner:1", "InfiniBand", "RoCE v2"},
                         [&] { connected_rig(cable_); }));
}

TEST_F(VerbsFabric, StripesOverRailsAndCarriesOnWithoutOne) {
  Rig rig = connected_rig(two_rails(0, 1));
  ASSERT_TRUE(fills_lanes(rig, 4));
  EXPECT_GT(nic::census().bytes_read["a0"], kKiB);
  EXPECT_GT(nic::census().bytes_read["a1"], kKiB);

  nic::set_port_state("b1", IBV_PORT_DOWN);
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"a1"}, [&] { read_some(rig); }));
  EXPECT_FALSE(rig.channel->healthy());
  rig.connect();
  read_some(rig);
  EXPECT_TRUE(rig.channel->healthy());
}

TEST_F(VerbsFabric, ABrokenRailEndsTheJobsOfTheOthersAsBystanders) {
  const Rig rig = connected_rig({{"a0:qps=1", "a1:qps=1"}, two_rails(0, 1).owner});
  ASSERT_TRUE(fills_lanes(rig, 2));
  const Source source = rig.publish(kKiB);
  const Buffer target = rig.destination(kKiB);
  nic::behave({.pace = nic::Pace::Stalled});
  // Each goes to the rail with less to do.
  Read first = rig.start(source, target, {every_other_run(4, 8)});
  Read second = rig.start(source, target, {every_other_run(4, 8)});
  nic::kill_device("a1");

  transport::Outcome cause = first.outcome.get();
  transport::Outcome caught = second.outcome.get();
  EXPECT_EQ(nic::census().unfinished, 0);
  if (cause.bystander) std::swap(cause, caught);
  EXPECT_EQ(code_of(cause), ErrorCode::PeerLost);
  EXPECT_FALSE(cause.bystander);
  EXPECT_EQ(code_of(caught), ErrorCode::PeerLost);
  EXPECT_TRUE(caught.bystander);
}

TEST_F(VerbsFabric, ARailOutlivesALostProbe) {
  const Cable cable = two_rails(0, 1);
  // A busy machine may overrun the probe's timeout, but hardly every time.
  for (int attempt = 0; attempt < 10 && nic::census().bytes_read["a1"] < kKiB; ++attempt) {
    Rig rig(cable);
    // One of the two starts on that rail.
    for (int turn = 0; turn < 2; ++turn) {
      nic::behave({.lossy_device = "a1"});
      rig.connect();
      nic::behave({});
      read_some(rig);
    }
  }
  EXPECT_GT(nic::census().bytes_read["a1"], kKiB);
}

TEST_F(VerbsFabric, WarnsOfALostRailOnlyBetweenPortsOfOneName) {
  const Cable unlike = two_rails(0, 1);
  const auto warnings_of = [](const Cable& cable) {
    Rig rig(cable);
    std::vector<std::string> warnings;
    set_log_handler([&](LogLevel level, std::string_view message) {
      if (level == LogLevel::Warning) warnings.emplace_back(message);
    });
    nic::inject(nic::Call::CreateQueuePair, 0, EIO);
    EXPECT_NO_THROW(rig.connect());
    set_log_handler({});
    return warnings;
  };
  EXPECT_THAT(warnings_of({.reader = unlike.reader, .owner = unlike.reader}),
              ElementsAre(HasSubstr("without the rail a")));
  EXPECT_THAT(warnings_of(unlike), ::testing::IsEmpty());
}

TEST_F(VerbsFabric, FindsRailsThatAreCrossedOrSilent) {
  for (const auto& [first, second] : {std::pair(1, 0), std::pair(0, 9), std::pair(9, 0)}) {
    const Cable cable = two_rails(first, second);
    nic::behave({.retry_time = std::chrono::hours(1)});
    read_some(connected_rig(cable));
    check_aftermath();
  }
}

TEST_F(VerbsFabric, LooksUpDeadRoutesAllAtOnce) {
  const Cable cable = two_rails(8, 9);
  nic::behave({.route_timeout = milliseconds(1000)});
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"no RDMA path", "a1:1", "b0:1", "no route"},
                         [&] { connected_rig(cable); }));
  EXPECT_GT(nic::census().most_route_lookups, 1);
}

TEST_F(VerbsFabric, APathMustAnswerWithTheRightBytesInTime) {
  Rig rig(cable_);
  nic::behave({.corrupts_reads = true});
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"wrong bytes"}, [&] { rig.connect(); }));
  nic::behave({.pace = nic::Pace::Stalled});
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"no answer"}, [&] { rig.connect(); }));
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"owner:1"},
                         [&] { rig.connect(Deadline(milliseconds(20))); }));
  std::stop_source stop;
  const std::jthread canceller([&](const std::stop_token& over) {
    while (nic::census().unfinished == 0 && !over.stop_requested()) std::this_thread::yield();
    stop.request_stop();
  });
  EXPECT_TRUE(fails_with(ErrorCode::Cancelled, {},
                         [&] { rig.connect(Deadline(Seconds(60), stop.get_token())); }));
}

TEST_F(VerbsFabric, AnyStepOfSettingUpMayFail) {
  using enum nic::Call;
  for (const auto& [call, steps] : std::map<nic::Call, int>{{OpenDevice, 2},
                                                            {RegisterMemory, 5},
                                                            {CreateCompletionQueue, 3},
                                                            {CreateQueuePair, 2},
                                                            {ModifyQueuePair, 6},
                                                            {PostRequest, 1}}) {
    for (int step = 0; step < steps; ++step) {
      nic::inject(call, step, EIO);
      EXPECT_THAT([&] { connected_rig(cable_); },
                  ::testing::ThrowsMessage<Error>(HasSubstr("Input/output error")));
      check_aftermath();
    }
  }
}

TEST_F(VerbsFabric, RefusesABadOfferAndKeepsServing) {
  const Rig rig = connected_rig(cable_);
  const verbs::QueueRequest request{
      .reader_port = {.max_message = 1}, .owner_port = 5, .reader = {1, 2, 16}};
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"port 5"},
                         [&] { rig.owner->accept(encode(verbs::Offer{{request}})); }));
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"has ended"},
                         [&] { rig.owner->accept(encode(verbs::Offer{.channel = 7})); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::InvalidArgument, {"malformed"}, [&] { rig.owner->accept({}); }));
  read_some(rig);
}

}  // namespace
}  // namespace shardwire::test
