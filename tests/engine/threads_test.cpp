#include <thread>

#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

using Threads = Cluster;

TEST_F(Threads, EightPutAndGetThroughSharedObjects) {
  const Shape shape = {96, 256};
  std::array clients = {client, Client(registry.address(), {{.transports = {"tcp"}}}),
                        Client(registry.address(), {.method = Method::Pack}),
                        Client(registry.address(), {.method = Method::Span})};
  volume.put(source_part("common", shape));
  const auto work = [&](int thread) {
    const std::string key = std::to_string(thread);
    for (int round = 1; round <= 25; ++round) {
      Client& reader = clients.at((thread + round) % clients.size());
      const PutOptions options{.version = round, .copy = round % 2 == 0};
      volume.put(source_part(key, shape, rank_slice("2:S(0)", 0, shape), round), options);
      second.put(source_part(key, shape, rank_slice("2:S(0)", 1, shape), round), options);
      volume.put(source_part("common", shape));
      const Part own = poisoned_part(key, shape, rank_slice("3:S(1)", thread % 3, shape));
      auto common = reader.get_async("common");
      reader.get(own);
      ASSERT_TRUE(holds(own, round));
      ASSERT_TRUE(holds({"common", common.wait()}, 1));
      reader.get_async(own).cancel();
      if (round % 5 == 0) {
        ASSERT_TRUE(reader.delete_key(key));
      }
    }
  };
  {
    std::vector<std::jthread> threads;
    threads.reserve(8);
    for (int thread = 0; thread < 8; ++thread) threads.emplace_back(work, thread);
  }
  EXPECT_EQ(client.keys(), std::vector<std::string>{"common"});
  EXPECT_TRUE(eventually([&] { return volume.counters().at("publications") == 1; }));
}

TEST_F(Threads, AHundredThousandReadsLeaveNothingBehind) {
  std::vector<Part> parts;
  parts.reserve(100);
  for (int i = 0; i < 100; ++i) parts.push_back(source_part(std::to_string(i), {2}));
  Share share = volume.share("model", parts, {.copy = true});
  share.publish(1);
  for (const char* transport : {"local", "tcp"}) {
    Subscription reads =
        Client(registry.address(), {{.transports = {transport}}}).subscribe("model", parts);
    reads.pull();
    const auto before = std::pair(count_own("fd"), count_own("task"));
    for (int pull = 0; pull < 1000; ++pull)
      ASSERT_EQ(reads.pull({.whole = true}).useful_bytes, 800);
    EXPECT_LE(count_own("fd"), before.first);
    EXPECT_LE(count_own("task"), before.second);
  }
}

}  // namespace
}  // namespace shardwire::test
