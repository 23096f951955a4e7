#include "endpoint/queue/wake_up.hpp"

#include <sched.h>

#include <atomic>
#include <thread>

#include <gtest/gtest.h>

#include "tests/endpoint/two_endpoints.hpp"

namespace shardwire::test {
namespace {

// On one processor, the woken thread often runs before the other has returned from `ring`.
TEST(WakeUp, OneThatWasSeenEndsWithTheNextArm) {
  constexpr int kRounds = 200;
  cpu_set_t processor{};
  CPU_SET(::sched_getcpu(), &processor);
  const auto pin = [&] { EXPECT_EQ(::sched_setaffinity(0, sizeof processor, &processor), 0); };
  endpoint::WakeUp wake_up;
  std::atomic<int> asked = 0;
  int stayed = 0;
  std::thread ringer([&] {
    pin();
    for (int round = 0; round < kRounds; ++round) {
      asked.wait(round);
      wake_up.ring();
    }
  });
  std::thread sleeper([&] {
    pin();
    wake_up.arm();
    for (int round = 0; round < kRounds; ++round) {
      ++asked;
      asked.notify_one();
      EXPECT_TRUE(readable(wake_up.fd(), 60'000));
      wake_up.arm();
      if (readable(wake_up.fd(), 0)) ++stayed;
    }
  });
  sleeper.join();
  ringer.join();
  EXPECT_EQ(stayed, 0);
}

}  // namespace
}  // namespace shardwire::test
