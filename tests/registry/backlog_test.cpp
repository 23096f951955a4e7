// The embedded registry, asked for more than its peers take.
#include <atomic>
#include <future>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "net/auth/token.hpp"
#include "net/rpc/connection.hpp"
#include "net/rpc/message.hpp"
#include "registry/codec.hpp"
#include "shardwire/registry.hpp"
#include "tests/support/peer_process.hpp"

namespace shardwire::registry {
namespace {

TEST(Backlog, LongRepliesWaitForRoomAndShortOnesDoNot) {
  constexpr int kRequests = 48;
  const Registry registry;
  const Deadline deadline(Seconds(120));
  const net::Network network{std::make_shared<net::Reactor>(1), net::resolve_token("")};
  const auto directory = open_directory(registry.address(), network);
  directory->transact({.writes = {{"long", Bytes(8 << 20)}}}, deadline);
  const auto count = [&](const char* prefix) {
    return directory->transact({.reads = {{prefix}}}, deadline).ranges.at(0).count;
  };

  const auto slow = net::Connection::dial(
      network, net::resolve(net::HostPort::parse(registry.address())), "the registry");
  slow->call(wire::Verb::Transact, encode(Transaction{}), deadline);
  std::promise<void> resume;
  network.reactor->post([resumed = resume.get_future().share()] { resumed.wait(); });
  std::atomic<int> answered = 0;
  const auto ask = [&](const Transaction& transaction) {
    slow->call(wire::Verb::Transact, encode(transaction),
               [&](const net::Reply& reply) { answered += reply.error ? 0 : 1; });
  };
  for (int i = 0; i < kRequests; ++i) {
    ask({.writes = {{fmt::format("served/{}", i), {}}}, .reads = {{"long"}}});
  }
  ask({.writes = {{"behind them", {}}}});
  ask({.writes = {{"heartbeat", {}}}, .urgent = true});

  EXPECT_TRUE(test::eventually([&] { return count("heartbeat") == 1 && count("served/") >= 32; }));
  // Each of these gives the registry a turn in which to serve another.
  for (int i = 0; i < kRequests; ++i) EXPECT_EQ(count("behind them"), 0);
  EXPECT_LT(count("served/"), kRequests);
  resume.set_value();
  EXPECT_TRUE(test::eventually([&] { return answered == kRequests + 2; }));
  EXPECT_EQ(count("behind them"), 1);
  network.reactor->stop();
}

}  // namespace
}  // namespace shardwire::registry
