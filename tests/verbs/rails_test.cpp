// One reader and many owners: which lanes it opens, and what dead ports cost it.
#include <algorithm>
#include <chrono>
#include <functional>
#include <future>
#include <latch>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "core/limits.hpp"
#include "tests/support/errors.hpp"
#include "tests/verbs/on_double.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::test {
namespace {

constexpr int kRails = 8;
constexpr int kOwners = 64;
constexpr int kNowhere = 99;

class VerbsRails : public OnDouble {
 protected:
  static std::string device(int host, int rail) { return fmt::format("host{}_{}", host, rail); }

  static std::vector<std::string> devices_of(int host, int rails = kRails) {
    std::vector<std::string> names(rails);
    for (int rail = 0; rail < rails; ++rail) names[rail] = device(host, rail);
    return names;
  }

  /// Each rail is a network of its own. Host 0 is the reader's.
  static void install(int hosts, int rails = kRails) {
    std::vector<nic::DeviceSpec> devices;
    for (int host = 0; host <= hosts; ++host) {
      for (int rail = 0; rail < rails; ++rail) {
        devices.push_back(nic::roce_device(device(host, rail), host + 1, rail));
      }
    }
    nic::install(devices);
  }

  /// Owners on one host would open the same devices, so one transport stands for them all.
  struct Cluster {
    explicit Cluster(int host_count, int rails = kRails)
        : reader(verbs::make_transport(devices_of(0, rails))) {
      for (int host = 1; host <= host_count; ++host) {
        hosts.push_back(verbs::make_transport(devices_of(host, rails)));
      }
    }

    void connect_in_turn(int owners) {
      for (int owner = 0; owner < owners; ++owner) {
        channels.push_back(connect(*reader, hosts[owner % hosts.size()]));
      }
    }

    std::unique_ptr<transport::Transport> reader;
    std::vector<std::shared_ptr<transport::Transport>> hosts;
    std::vector<Connected> channels;
  };

  static int calls(nic::Call call) { return nic::census().calls[call]; }
  static std::uint64_t probes_on(int rail) {
    return nic::census().bytes_read[device(0, rail)] / sizeof(std::uint64_t);
  }
  static int failed_probes() { return nic::census().unanswered + nic::census().failed_lookups; }
};

TEST_F(VerbsRails, AnOwnerCostsOneQueuePairAndTwoMessagesAndThePortsShareThem) {
  install(1);
  Cluster cluster(1);
  const int objects = nic::census().objects;
  const int registrations = calls(nic::Call::RegisterMemory);
  cluster.connect_in_turn(kOwners);
  EXPECT_EQ(nic::census().queue_pairs, 2 * kOwners) << "one at each end";
  EXPECT_EQ(nic::census().objects - objects, 3 * kOwners) << "and a completion queue";
  EXPECT_EQ(calls(nic::Call::RegisterMemory) - registrations, kOwners);
  for (const Connected& owner : cluster.channels) EXPECT_EQ(*owner.handshakes, 2);
  for (int rail = 0; rail < kRails; ++rail) EXPECT_EQ(probes_on(rail), kOwners / kRails);
}

TEST_F(VerbsRails, OnlyABacklogOpensMoreLanes) {
  install(1, 2);
  const Rig rig = connected_rig({devices_of(0, 2), devices_of(1, 2)});
  const Source source = rig.publish(kMiB);
  const Buffer target = rig.destination(kMiB);
  for (int job = 0; job < 4; ++job) rig.read_exactly(source, target, {long_copy()});
  nic::behave({.pace = nic::Pace::OnlyProbes});
  std::vector<Read> reads(32);
  for (Read& read : reads) read = rig.start(source, target, {{.run_length = 64 * kKiB}});
  nic::behave({});
  for (Read& read : reads) EXPECT_FALSE(read.outcome.get().error);
  EXPECT_EQ(calls(nic::Call::CreateQueuePair), 2);

  EXPECT_TRUE(fills_lanes(rig, 4));
  EXPECT_EQ(calls(nic::Call::CreateQueuePair), 2 * 4);
}

TEST_F(VerbsRails, TheLanesOfOneNicShareABacklog) {
  install(1, 2);
  Rig rig({devices_of(0, 2), devices_of(1, 2)});
  nic::set_port_state(device(0, 1), IBV_PORT_DOWN);
  rig.connect();
  ASSERT_TRUE(fills_lanes(rig, 2));
  nic::set_port_state(device(0, 1), IBV_PORT_ACTIVE);
  const Source source = rig.publish(kMiB);
  const Buffer target = rig.destination(kMiB);
  EXPECT_TRUE(eventually([&] {
    nic::behave({.pace = nic::Pace::OnlyProbes});
    std::vector<Read> reads(3);
    for (Read& read : reads)
      read = rig.start(source, target, {{.run_length = kMiB, .loops = {{.count = 4}}}});
    nic::behave({});
    for (Read& read : reads) EXPECT_FALSE(read.outcome.get().error);
    return nic::census().bytes_read[device(0, 1)] > kMiB;
  }));
}

TEST_F(VerbsRails, ABacklogOpensNoneWhileOtherOwnersFillThePorts) {
  install(1);
  {
    Rig rig({devices_of(0), devices_of(1)});
    std::vector<Connected> owners;
    owners.reserve(kOwners);
    while (owners.size() < kOwners) owners.push_back(connect(*rig.reader, rig.owner));
    rig.channel = owners.front().channel;
    const Source source = rig.publish(kMiB);
    const Buffer target = rig.destination(kMiB);
    nic::behave({.pace = nic::Pace::OnlyProbes});
    std::vector<std::pair<std::shared_ptr<transport::Channel>, Read>> reads;
    for (int job = 0; job < 8; ++job) {
      for (const Connected& owner : owners) {
        rig.channel = owner.channel;
        reads.emplace_back(owner.channel, rig.start(source, target, {long_copy()}));
      }
    }
    for (auto& [channel, read] : reads) channel->cancel(read.id);
    for (auto& [channel, read] : reads) EXPECT_TRUE(read.outcome.get().error);
  }
  EXPECT_EQ(calls(nic::Call::CreateQueuePair), 2 * kOwners);
}

TEST_F(VerbsRails, OwnersOneAfterAnotherMeetASilentPortTwice) {
  // The port is the reader's or a host's, and either its packets or its routes are lost.
  for (const auto& [host, route_ms] : {std::pair(0, 0), {0, 1}, {1, 0}}) {
    install(8);
    Cluster cluster(8);
    nic::set_network(device(host, 3), kNowhere);
    nic::behave({.route_timeout = std::chrono::milliseconds(route_ms)});
    if (host == 1) cluster.hosts.resize(1);
    const auto start = Clock::now();
    cluster.connect_in_turn(kOwners);
    // On a slow machine, each second adds a host to probe, and a probe of each in the background.
    const int seconds = static_cast<int>(Seconds(Clock::now() - start).count());
    EXPECT_GE(failed_probes(), 1);
    EXPECT_LE(failed_probes(), (host == 0 ? 2 + seconds : 1) * (1 + seconds));
  }
}

TEST_F(VerbsRails, OwnersAllAtOnceWaitForASilentPortTogether) {
  install(8);
  Cluster cluster(8);
  nic::set_network(device(0, 3), kNowhere);
  nic::behave({.retry_time = std::chrono::hours(1)});
  // No connect gets past its offer of a queue pair until all have made theirs.
  std::latch offered(kOwners);
  const auto connect_to = [&](transport::Transport& owner) {
    Connected connected;
    const auto handshake = [&](const Bytes& offer) {
      if (++*connected.handshakes == 2) offered.arrive_and_wait();
      transport::Accepted accepted = owner.accept(offer);
      connected.owner_state = accepted.state;
      return accepted.answer;
    };
    const auto refuse = [](const Bytes&, const Deadline& limit) -> Bytes {
      limit.fail_timeout("");
    };
    connected.channel = cluster.reader->connect({.address = "owner:1", .late_handshake = refuse},
                                                handshake, Deadline(Seconds(60)));
    return connected;
  };
  std::vector<std::future<Connected>> connects(kOwners);
  for (int owner = 0; owner < kOwners; ++owner) {
    connects[owner] =
        std::async(std::launch::async, connect_to, std::ref(*cluster.hosts[owner % 8]));
  }
  for (auto& connected : connects) cluster.channels.push_back(connected.get());
  EXPECT_GE(nic::census().most_unanswered, 2) << "a probe must not wait for another";
  // A slow machine may give up on other rails too, and then try this one again.
  const auto tried_again = std::ranges::count_if(
      cluster.channels, [](const Connected& owner) { return *owner.handshakes > 2; });
  EXPECT_GE(tried_again, kOwners / kRails);
  if (tried_again == kOwners / kRails) {
    EXPECT_EQ(failed_probes(), kOwners / kRails);
  }
}

TEST_F(VerbsRails, AnOwnerThatAPortCannotReachDoesNotCondemnIt) {
  install(2, 2);
  Cluster cluster(2, 2);
  nic::set_network(device(1, 1), kNowhere);
  for (int turn = 0; turn < 2; ++turn) {
    cluster.channels.push_back(connect(*cluster.reader, cluster.hosts[0]));
  }
  ASSERT_GE(failed_probes(), 1);
  ASSERT_EQ(probes_on(1), 0);

  // The very next owner tries the port in the background, and then first lanes use it again.
  cluster.channels.push_back(connect(*cluster.reader, cluster.hosts[1]));
  EXPECT_TRUE(eventually([] { return probes_on(1) == 1; }));
  EXPECT_TRUE(eventually([&] {
    const std::uint64_t before = probes_on(0);
    cluster.channels.push_back(connect(*cluster.reader, cluster.hosts[1]));
    return probes_on(0) == before;
  }));
}

TEST_F(VerbsRails, AnOwnerThatNoPortReachesCastsNoDoubt) {
  install(2, 2);
  Cluster cluster(2, 2);
  for (const int rail : {0, 1}) nic::set_network(device(1, rail), kNowhere);
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"no RDMA path"},
                         [&] { connect(*cluster.reader, cluster.hosts[0]); }));
  for (int turn = 0; turn < 2; ++turn) connect(*cluster.reader, cluster.hosts[1]);
  EXPECT_EQ(probes_on(0), 1);
  EXPECT_EQ(probes_on(1), 1);
}

TEST_F(VerbsRails, CrossedCablesAreSearchedForOnce) {
  install(1, 2);
  Cluster cluster(1, 2);
  for (const int rail : {0, 1}) nic::set_network(device(0, rail), 1 - rail);
  cluster.connect_in_turn(8);
  EXPECT_EQ(failed_probes(), 1 + 1 + 2) << "two single rails, and then all pairs";
  EXPECT_EQ(nic::census().queue_pairs, 2 * (8 + 1)) << "the owner keeps none of those that failed";
}

TEST_F(VerbsRails, AChannelUsesARailThatComesBack) {
  for (const int host : {0, 1}) {
    install(1, 2);
    Rig rig({{device(0, 0) + ":qps=1", device(0, 1) + ":qps=1"}, devices_of(1, 2)});
    // The reader's port is silent, or else the owner's is down.
    if (host == 0) nic::set_network(device(0, 1), kNowhere);
    if (host == 1) nic::set_port_state(device(1, 1), IBV_PORT_DOWN);
    rig.connect();
    EXPECT_TRUE(fills_lanes(rig, 1));
    EXPECT_TRUE(host == 1 || eventually([] { return failed_probes() > 0; }));
    EXPECT_EQ(probes_on(1), 0);

    nic::set_network(device(0, 1), 1);
    nic::set_port_state(device(1, 1), IBV_PORT_ACTIVE);
    EXPECT_TRUE(fills_lanes(rig, 2));
    EXPECT_TRUE(rig.channel->healthy());
    EXPECT_EQ(nic::census().queue_pairs, 2 * 2);
  }
}

TEST_F(VerbsRails, AnyStepOfAddingALaneMayFail) {
  using enum nic::Call;
  for (const auto& [call, steps] : std::map<nic::Call, int>{{RegisterMemory, 1},
                                                            {CreateCompletionQueue, 1},
                                                            {CreateQueuePair, 2},
                                                            {ModifyQueuePair, 6}}) {
    for (int step = 0; step < steps; ++step) {
      const Rig rig = connected_rig({{"mlx5_0"}, cable_.owner});
      const Source source = rig.publish(kMiB);
      const Buffer target = rig.destination(kMiB);
      const int before = calls(call);
      nic::inject(call, step, EIO);
      nic::behave({.pace = nic::Pace::OnlyProbes});
      Read first = rig.start(source, target, {long_copy()});
      Read second = rig.start(source, target, {{.run_length = kMiB}});
      EXPECT_TRUE(eventually([&] { return calls(call) > before + step; }));
      nic::behave({});
      EXPECT_FALSE(first.outcome.get().error);
      EXPECT_FALSE(second.outcome.get().error);
      rig.read_exactly(source, target, {{.run_length = kKiB}});
      EXPECT_TRUE(rig.channel->healthy());
    }
  }
}

}  // namespace
}  // namespace shardwire::test
