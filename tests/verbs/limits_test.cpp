// What the transport asks of a device, and how much.
#include "core/limits.hpp"

#include <sys/resource.h>

#include <chrono>
#include <thread>

#include "tests/support/errors.hpp"
#include "tests/verbs/on_double.hpp"

namespace shardwire::test {
namespace {

using VerbsLimits = OnDouble;

TEST_F(VerbsLimits, KeepsWithinTheLimitsOfEitherEnd) {
  for (const int weak : {0, 1}) {
    for (const bool small_regions : {false, true}) {
      std::vector devices{nic::roce_device("mlx5_0", 1), nic::roce_device("mlx5_1", 2)};
      nic::DeviceSpec& device = devices[weak];
      device.queue_depth = device.scatter_entries = device.reads_issued = 3;
      device.reads_served = 2;
      device.ports[0].mtu = IBV_MTU_1024;
      if (small_regions) device.max_region = kMiB;
      if (!small_regions) device.ports[0].max_message = 256 * kKiB;
      nic::install(devices);
      {
        const Rig rig = connected_rig(cable_);
        const Source source = rig.publish(5 * kMiB);
        const Buffer target = rig.destination(5 * kMiB);
        EXPECT_EQ(rig.read_exactly(source, target, {{.run_length = 5 * kMiB}}),
                  small_regions ? 5 : 20);
        rig.read_exactly(source, target, {{3, 11, 70001, {{70, 70001, 70020}}}});
      }
      check_aftermath();
    }
  }
}

TEST_F(VerbsLimits, GrantsTheLeastAccessAndHidesPointers) {
  const Rig rig = connected_rig(cable_);
  const Source source = rig.publish(kKiB);
  const Buffer target = rig.destination(kKiB);
  const auto registrations = nic::census().registrations;
  const nic::Registration& published = registrations.at(registrations.size() - 2);
  EXPECT_EQ(published.data, source.mapping->data());
  EXPECT_EQ(published.size, kKiB);
  EXPECT_EQ(published.access, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING);
  EXPECT_LT(published.address, 2 * kMiB);
  EXPECT_EQ(registrations.back().access, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING);
  EXPECT_TRUE(target.registration->describe().empty());
}

TEST_F(VerbsLimits, AWriteHasLandedInEveryRegionWhenItEnds) {
  const Rig rig = connected_rig(cable_);
  const Source first = rig.publish(kKiB, transport::Access::Writable);
  const Source second = rig.publish(kKiB, transport::Access::Writable);
  const Buffer local = rig.destination(kKiB, transport::Access::Both);
  const auto ended = std::make_shared<std::promise<transport::Outcome>>();
  auto outcome = ended->get_future();
  rig.channel->read(
      {.segments = {{first.remote.get(), local.registration.get(), {.run_length = kKiB}},
                    {second.remote.get(), local.registration.get(), {.run_length = kKiB}}},
       .write = true,
       .done = [ended](const auto& result) { ended->set_value(result); }});
  EXPECT_EQ(outcome.get().operations, 4);
  EXPECT_TRUE(first.poisoned() && second.poisoned());
}

TEST_F(VerbsLimits, TheMemlockErrorCountsEveryDevice) {
  const Rig rig = connected_rig({});
  rlimit original{};
  ASSERT_EQ(::getrlimit(RLIMIT_MEMLOCK, &original), 0);
  const rlimit lowered{.rlim_cur = 64 * kKiB, .rlim_max = original.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_MEMLOCK, &lowered), 0);
  nic::behave({.obeys_memlock = true});
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded,
                         {"2 devices", "needs 128.00 KiB", "is 64.00 KiB", "ulimit -l"},
                         [&] { return rig.publish(64 * kKiB); }));
  EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &original), 0);
}

TEST_F(VerbsLimits, AQueueOverTheMemlockLimitIsNoCablingFault) {
  Rig rig(cable_);
  rlimit original{};
  ASSERT_EQ(::getrlimit(RLIMIT_MEMLOCK, &original), 0);
  const rlimit lowered{.rlim_cur = kKiB, .rlim_max = original.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_MEMLOCK, &lowered), 0);
  for (const auto call : {nic::Call::CreateCompletionQueue, nic::Call::CreateQueuePair}) {
    nic::inject(call, 0, ENOMEM);
    EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"ulimit -l"}, [&] { rig.connect(); }));
  }
  EXPECT_EQ(::setrlimit(RLIMIT_MEMLOCK, &original), 0);
}

TEST_F(VerbsLimits, ChainsReadsSignalsFewAndMovesNoGaps) {
  const Rig rig = connected_rig(cable_);
  const Source source = rig.publish(kMiB);
  const Buffer target = rig.destination(kMiB);
  nic::Census before = nic::census();
  rig.read_exactly(source, target, {every_other_run(3200, 100)});
  nic::Census after = nic::census();
  EXPECT_EQ(after.bytes_read["mlx5_0"] - before.bytes_read["mlx5_0"], 3200 * 100);
  EXPECT_EQ(after.requests - before.requests, 3200);
  EXPECT_EQ(after.posts - before.posts, 100);
  EXPECT_EQ(after.signalled - before.signalled, 100);
}

TEST_F(VerbsLimits, LongReadsGoOutSinglyButShareACompletion) {
  const Rig rig = connected_rig(cable_);
  const nic::Census before = nic::census();
  rig.read_exactly(rig.publish(8 * kMiB), rig.destination(8 * kMiB), {{.run_length = 8 * kMiB}});
  EXPECT_EQ(nic::census().posts - before.posts, 8);
  EXPECT_EQ(nic::census().signalled - before.signalled, 1);
}

TEST_F(VerbsLimits, AHundredThousandJobsLeaveNothingBehindAndThenItSleeps) {
  const Rig rig = connected_rig(cable_);
  const Source source = rig.publish(kKiB);
  const Buffer target = rig.destination(kKiB);
  const int objects = nic::census().objects;
  const auto descriptors = count_entries("/proc/self/fd");
  const auto threads = count_entries("/proc/self/task");
  for (int round = 0; round < 100; ++round) {
    std::vector<Read> reads(1000);
    for (Read& read : reads) read = rig.start(source, target, {{.run_length = 8}});
    for (Read& read : reads) ASSERT_FALSE(read.outcome.get().error);
  }
  EXPECT_EQ(nic::census().objects, objects);
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
  EXPECT_LE(count_entries("/proc/self/task"), threads);

  // The last poll may have left one event behind.
  const std::uint64_t polls = nic::census().polls;
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  EXPECT_LE(nic::census().polls, polls + 1);
}

}  // namespace
}  // namespace shardwire::test
