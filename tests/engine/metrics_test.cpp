#include "tests/support/metrics.hpp"

#include <gmock/gmock.h>

#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

class Metered : public Cluster {};

TEST_F(Metered, ReadsAreTimedAndTheirBytesAndFailuresCounted) {
  Client over_tcp(registry.address(), {.transport = {.transports = {"tcp"}}});
  volume.put(source_part("w", {8, 4}));
  const Report first = over_tcp.get(poisoned_part("w", {8, 4}));
  const Report second_report = over_tcp.get_async(poisoned_part("w", {8, 4}, rows(0, 2, 4))).wait();
  EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {}, [&] { over_tcp.get("nothing"); }));

  const Metrics metrics = over_tcp.metrics();
  const Labels get = {{"call", "get"}};
  EXPECT_EQ(series(metrics, "call_seconds", get).value, 2);
  EXPECT_DOUBLE_EQ(series(metrics, "plan_seconds", get).sum,
                   (first.plan_seconds + second_report.plan_seconds).count());
  EXPECT_DOUBLE_EQ(series(metrics, "transfer_seconds", get).sum,
                   (first.transfer_seconds + second_report.transfer_seconds).count());
  EXPECT_EQ(series(metrics, "lease_wait_seconds").value, 2);
  EXPECT_EQ(series(metrics, "call_seconds", {{"call", "registry"}}).value, 3);
  EXPECT_EQ(series(metrics, "useful_bytes", {{"call", "get"}, {"transport", "tcp"}}).value, 160);
  EXPECT_EQ(series(metrics, "failures", {{"call", "get"}, {"code", "KeyNotFound"}}).value, 1);
  EXPECT_EQ(over_tcp.counters().at("failures"), 1);
  EXPECT_EQ(over_tcp.counters().at("wire_bytes"), first.wire_bytes + second_report.wire_bytes);
  EXPECT_EQ(series(volume.metrics(), "call_seconds", {{"call", "put"}}).value, 1);
}

TEST_F(Metered, AnUpdateShowsHowLongAReaderHeldItUp) {
  constexpr Seconds kPatience{0.05};
  Share share = volume.share("m", {source_part("w", {8, 4})}, {.patience = kPatience});
  Subscription subscription = client.subscribe("m", {poisoned_part("w", {8, 4})});
  share.publish(1);
  subscription.pull();
  share.wait_pulled(1);
  EXPECT_TRUE(fails_with(kInvalid, {}, [&] { share.publish(1); }));
  const auto retract = [&](std::uint64_t, std::uint64_t) { share.retract(); };
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {},
                         [&] { subscription.pull({.read = {.progress = retract}}); }));
  share.publish(2);

  const Metrics owner = volume.metrics();
  EXPECT_EQ(series(owner, "reader_wait_seconds").value, 1);
  EXPECT_GE(series(owner, "reader_wait_seconds").sum, kPatience.count());
  EXPECT_EQ(series(owner, "call_seconds", {{"call", "publish"}}).value, 2);
  EXPECT_EQ(series(owner, "call_seconds", {{"call", "wait_pulled"}}).value, 1);
  EXPECT_EQ(series(owner, "failures", {{"call", "publish"}, {"code", "InvalidArgument"}}).value, 1);
  const Metrics reader = client.metrics();
  EXPECT_EQ(series(reader, "call_seconds", {{"call", "pull"}}).value, 1);
  EXPECT_EQ(series(reader, "failures", {{"call", "pull"}, {"code", "VersionRevoked"}}).value, 1);
}

TEST_F(Metered, TheRegistryIsSeenFromBothEnds) {
  volume.put(source_part("w", {8, 4}));
  // One for each volume and key, and two for a volume that holds keys. That also waits for deletes.
  ASSERT_TRUE(eventually([&] { return registry.counters().at("records") == 5; }));
  const Counters before = registry.counters();
  EXPECT_EQ(before.at("sessions"), 3);
  const Handle<Report> waiting =
      client.subscribe("m", {poisoned_part("w", {8, 4})}).pull_async({.min_version = 1});
  EXPECT_TRUE(eventually([&] { return registry.counters().at("waiting_requests") == 2; }));
  EXPECT_GT(registry.counters().at("reply_bytes"), before.at("reply_bytes"));
  EXPECT_EQ(volume.counters().at("registry_away"), 0);

  registry.close();
  EXPECT_TRUE(eventually([&] { return volume.counters().at("registry_away") == 1; }));
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {}, [&] { client.exists("w", Seconds{0.3}); }));
  EXPECT_EQ(
      series(client.metrics(), "failures", {{"call", "registry"}, {"code", "PeerLost"}}).value, 1);
}

TEST_F(Metered, AllObjectsOfAProcessFitOneScrapeEvenWhenClosed) {
  const Subscription resharing =
      client.subscribe("m", {poisoned_part("w", {8, 4})}, {.reshare = true});
  second.close();
  Metrics all;
  for (const Metrics& more : {registry.metrics(), volume.metrics({{"id", "trainer"}}),
                              second.metrics(), client.metrics({{"rank", "3"}})}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  EXPECT_THAT(prometheus_text(all),
              ::testing::HasSubstr("\nshardwire_leases{id=\"trainer\",role=\"volume\"} 0\n"));
  EXPECT_EQ(series(all, "leases", {{"rank", "3"}, {"role", "reshare"}}).kind, MetricKind::Gauge);
}

}  // namespace
}  // namespace shardwire::test
