// Volumes and clients on both back ends, while processes and the registry come and go.
#include <malloc.h>
#include <sys/resource.h>

#include <csignal>
#include <future>

#include <fmt/core.h>

#include "core/limits.hpp"
#include "engine/records/manifest.hpp"
#include "net/auth/token.hpp"
#include "net/rpc/connection.hpp"
#include "registry/directory.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

using Names = std::vector<std::string>;
constexpr Seconds kAmple{60};

/// One rank of two, in a volume of its own.
struct Trainer {
  Trainer(const std::string& registry, std::int64_t rank, const std::string& run = "",
          bool replace = false)
      : volume(registry),
        part(source_part("w", {4, 4}, rank_slice("2:S(0)", rank, {4, 4}))),
        share(volume.share("model", {part},
                           {.rank = rank, .world_size = 2, .run = run, .replace = replace})) {}

  void publish(std::uint64_t version) {
    share.update(version, [&] { fill(part, version); });
  }

  Volume volume;
  Part part;
  Share share;
};

struct Job {
  Job(const std::string& registry, std::uint64_t version, const std::string& run = "",
      bool replace = false)
      : first(registry, 0, run, replace), second(registry, 1, run, replace) {
    publish(version);
  }

  void publish(std::uint64_t version) {
    first.publish(version);
    second.publish(version);
  }

  Trainer first;
  Trainer second;
};

/// Returns once the volumes have announced themselves to a registry that was restarted.
void await_return(std::initializer_list<Volume*> volumes) {
  for (Volume* volume : volumes) volume->put(source_part("present", {1}));
}

class Clusters : public OnEitherBackend {
 public:
  void restart() {
    stop();
    start_afresh();
  }

  Client client{address()};
  Part out = poisoned_part("w", {4, 4});
  Subscription subscription = client.subscribe("model", {out});
};
INSTANTIATE_TEST_SUITE_P(, Clusters, both_backends(), backend_name);

TEST_P(Clusters, KeysArePutReadAndDeleted) {
  Volume volume(address());
  auto waiting = std::async(std::launch::async, [&] { return client.wait("k/299", kAmple); });
  std::vector<Part> parts;
  std::vector<Part> outs;
  for (int i = 0; i < 300; ++i) {
    parts.push_back(source_part(fmt::format("k/{}", i), {8}, {}, i));
    outs.push_back(poisoned_part(parts.back().key, {8}));
  }
  volume.put_batch(parts);
  EXPECT_EQ(waiting.get().shape, Shape{8});
  volume.put(source_part("k/0", {8}, {}, 300));
  client.get_batch(outs);
  for (int i = 0; i < 300; ++i) EXPECT_TRUE(holds(outs[i], i == 0 ? 300 : i));
  EXPECT_TRUE(client.delete_key("k/7"));
  EXPECT_EQ(client.num_keys(), 299);
  volume.close();
  EXPECT_EQ(client.num_keys(), 0);
}

TEST_P(Clusters, AShareWithAManifestOfMegabytesIsPulled) {
  std::vector<Part> parts = {source_part("w", {4, 4})};
  for (int i = 0; i < 2000; ++i) parts.push_back(source_part(fmt::format("{:<1000}", i), {1}));
  auto pull = subscription.pull_async({.read = {.timeout = kAmple}});
  Volume volume(address());
  Share share = volume.share("model", parts);
  share.publish(1);
  share.wait_pulled(1, kAmple);
  EXPECT_EQ(pull.wait().version, 1);
  EXPECT_TRUE(holds(out, 1));
  share.close();
  EXPECT_TRUE(client.keys().empty());
}

TEST_P(Clusters, AFrozenVolumeLeavesAndReturnsWithoutWhatWasDeleted) {
  const Setting limit("SHARDWIRE_SILENCE_LIMIT", "2");
  PeerProcess peer(address(), "tcp");
  peer.run("put kept 4 4 1:R 0 copy 1");
  peer.run("put deleted 4 4 1:R 0 copy 1");
  peer.freeze();
  EXPECT_TRUE(eventually([&] { return client.keys().empty(); }));
  client.delete_key("deleted");
  peer.thaw();
  client.wait("kept", kAmple);
  EXPECT_EQ(client.keys(), Names{"kept"});
  EXPECT_TRUE(holds({"", client.get("kept")}, 1));
  EXPECT_TRUE(eventually([&] { return peer.counter("publications") == 1; }));
  peer.kill();
  EXPECT_TRUE(eventually([&] { return client.keys().empty(); }));
}

TEST_P(Clusters, ADeletedKeyIsUnlistedThoughItsVolumeCannotReachTheRegistry) {
  std::optional<Relay> relay(endpoint);
  Volume volume(address_at(relay->address()));
  volume.put(source_part("deleted", {1}));
  relay.reset();
  client.delete_key("deleted");
  EXPECT_EQ(client.keys(), Names{});
}

TEST_P(Clusters, CallsOutlastARestartAndPullsAreRemembered) {
  Job job(address(), 1);
  job.first.volume.put(source_part("deleted", {1}));
  client.delete_key("deleted");
  subscription.pull();
  stop();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {endpoint}, [&] { client.keys("", Seconds(0.5)); }));
  auto counted = std::async(std::launch::async, [&] { job.first.share.wait_pulled(1, kAmple); });
  start_afresh();
  counted.get();

  stop();
  auto pull = subscription.pull_async({.min_version = 2, .read = {.timeout = kAmple}});
  job.publish(2);
  start_afresh();
  EXPECT_EQ(pull.wait().version, 2);
  EXPECT_TRUE(holds(out, 2));
  EXPECT_EQ(client.keys(), Names{"model/w"});
}

TEST_P(Clusters, ASupersededRunStaysSoAfterItsSuccessorAndTheRegistryHaveGone) {
  Job old(address(), 90);
  Job(address(), 5, "", true).publish(6);
  // No reader has seen the new run. This request comes after the news of it.
  eventually([&, rounds = 0]() mutable {
    await_return({&old.first.volume, &old.second.volume});
    return ++rounds == 5;
  });
  restart();
  await_return({&old.first.volume, &old.second.volume});
  EXPECT_TRUE(
      fails_with(ErrorCode::InvalidArgument, {"taken the name over"}, [&] { old.publish(91); }));
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"has gone"}, [&] { client.get("model/w"); }));
  const Job next(address(), 7);
  EXPECT_EQ(subscription.pull().version, 7);
}

TEST_P(Clusters, RunsDoNotCombineAcrossARestart) {
  Trainer survivor(address(), 0);
  survivor.publish(3);
  Trainer(address(), 1).publish(3);
  restart();
  await_return({&survivor.volume});
  Trainer newcomer(address(), 1);
  newcomer.publish(3);
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"rank"}, [&] { client.get("model/w"); }));
}

TEST_P(Clusters, ARestoredPullDoesNotCountForALaterJobOfTheSameName) {
  {
    const Job old(address(), 90, "run");
    subscription.pull();
  }
  Job job(address(), 5, "run");
  restart();
  client.keys();
  await_return({&job.first.volume});
  EXPECT_TRUE(
      fails_with(ErrorCode::Timeout, {}, [&] { job.first.share.wait_pulled(1, Seconds(0.2)); }));
}

TEST_P(Clusters, ARankJoinsItsRunWhicheverAnswerIsLost) {
  Relay relay(endpoint);
  Volume volume(address_at(relay.address()));
  const Part part = source_part("w", {4, 4}, rank_slice("2:S(0)", 1, {4, 4}));
  for (int lost = 1; lost <= (on_etcd() ? 8 : 4); ++lost) {
    Trainer first(address(), 0);
    first.publish(1);
    relay.lose_answer(lost);
    Share second = volume.share("model", {part}, {.rank = 1, .world_size = 2});
    second.publish(1);
    EXPECT_TRUE(holds({"", client.get("model/w")}, 1)) << lost;
  }
}

TEST_P(Clusters, APullKeepsItsDeadlineIfTheRegistryFallsSilentAndCountsLater) {
  Job job(address(), 1);
  Relay relay(endpoint);
  Subscription relayed = Client(address_at(relay.address())).subscribe("model", {out});
  relayed.pull();
  job.publish(2);
  // The wait for the registry to note a pull has a limit of its own, which is 2 s.
  const auto too_late = Clock::now() + Seconds(2);
  relayed.pull({.read = {.timeout = Seconds(1), .progress = [&](auto, auto) { relay.cut(true); }}});
  EXPECT_LT(Clock::now(), too_late);
  EXPECT_TRUE(holds(out, 2));
  relay.cut(false);
  job.first.share.wait_pulled(1, kAmple);
}

TEST(Scale, ADepartureDoesNotSendTheOtherManifestsAgain) {
  const Registry registry;
  const Relay relay(registry.address());
  Client client(relay.address());
  Volume volume(registry.address());
  std::vector<Part> parts(200);
  for (int i = 0; i < 200; ++i) parts[i] = source_part(fmt::format("{:<500}", i), {1});
  Share staying = volume.share("model", parts, {.run = "run"});
  Share leaving = volume.share("model", parts, {.run = "run"});
  staying.publish(1);
  leaving.publish(1);
  const std::string key = "model/" + parts.front().key;
  EXPECT_EQ(client.info(key).shards.size(), 2);
  const std::uint64_t bytes = relay.bytes_from_server();
  leaving.close();
  EXPECT_EQ(client.info(key).shards.size(), 1);
  EXPECT_LT(relay.bytes_from_server() - bytes, bytes / 100);
}

TEST(Restart, AReadInFlightFindsItsKeyAgain) {
  Registry registry;
  Volume volume(registry.address());
  Client client(registry.address());
  volume.put(source_part("w", {8}));
  registry.close();
  auto read = client.get_async("w");
  EXPECT_FALSE(read.done(Seconds(0.6)));
  const Registry restarted({.listen = registry.address()});
  EXPECT_TRUE(holds({"", read.wait()}, 1));
}

// As after a partition that one end has given up on, which the other learns only when it next asks.
TEST(Restart, AConnectionThatDiedUnnoticedIsMadeAgain) {
  const Registry registry;
  Volume volume(registry.address());
  volume.put(source_part("key", {4}));
  Share share = volume.share("model", {source_part("w", {4})});
  share.publish(1);
  Relay relay(volume.address());
  const auto directory =
      registry::open_directory(registry.address(), {.token = net::resolve_token({})});
  const Deadline deadline(kAmple);
  const auto all = directory->transact({.reads = {{"k/"}, {"s/"}}}, deadline);
  for (const registry::RangeResult& range : all.ranges) {
    for (const registry::Record& record : range.records) {
      if (record.key.starts_with("s/") && record.key.find("/m/") == std::string::npos) continue;
      engine::Manifest manifest = engine::decode_manifest(record.value);
      manifest.owner.address = relay.address();
      directory->transact({.writes = {{record.key, encode(manifest)}}}, deadline);
    }
  }

  Client client(registry.address(), {{.transports = {"tcp"}}});
  const Part out = poisoned_part("w", {4});
  Subscription subscription = client.subscribe("model", {out});
  subscription.pull();
  for (int turn = 0; turn < 2; ++turn) {
    relay.lose_answer(1);
    EXPECT_EQ(subscription.pull().version, 1);
    relay.lose_answer(1);
    EXPECT_EQ(client.get("key").num_elements(), 4);
  }
  relay.lose_answer(1);
  EXPECT_TRUE(client.delete_key("key"));
}

TEST(EtcdOfThree, LosesAnyOneMember) {
  EtcdCluster etcd(3);
  Job job(etcd.address(), 1);
  Client client(etcd.address());
  const Part out = poisoned_part("w", {4, 4});
  Subscription subscription = client.subscribe("model", {out});
  std::uint64_t version = 1;
  const auto step_after = [&](const std::function<void()>& fault) {
    auto pull = subscription.pull_async({.min_version = ++version, .read = {.timeout = kAmple}});
    fault();
    job.publish(version);
    EXPECT_EQ(pull.wait().version, version);
    EXPECT_TRUE(holds(out, version));
    job.second.share.wait_pulled(1, kAmple);
  };
  for (std::size_t member = 0; member < etcd.size(); ++member) {
    step_after([&] { etcd.kill(member); });
    etcd.start(member);
  }
  // Those who used the last member killed are now at the first.
  step_after([&] { ::kill(etcd.pid(0), SIGSTOP); });
  etcd.kill(0);
  EXPECT_EQ(Client(etcd.address()).keys(), Names{"model/w"});
}

TEST(Limits, TooManyShardsOfOneKeyAreRefused) {
  const Registry registry;
  Volume volume(registry.address());
  const std::vector<Part> shards(kMaxShardsPerKey + 1, source_part("w", {2}, Slice{{0}, {1}}));
  EXPECT_TRUE(
      fails_with(ErrorCode::LimitExceeded, {"'w'", "65536"}, [&] { volume.put_batch(shards); }));
}

TEST(Scale, OneRegistryServesHundredsOfVolumesAndSubscribers) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  constexpr std::int64_t kRanks = 32;  // Threads are costly under a sanitizer.
#else
  constexpr std::int64_t kRanks = 256;
#endif
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_max < 40 * kRanks) GTEST_SKIP() << "`ulimit -Hn` is below " << 40 * kRanks;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);

  const Registry registry;
  const TransportOptions tcp{.transports = {"tcp"}};
  const Shape shape = {kRanks, 4};
  std::vector<Part> sources;
  std::vector<Part> outs;
  std::vector<Share> shares;
  std::vector<Client> clients;
  std::vector<Subscription> subscriptions;
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    sources.push_back(source_part("w", shape, Slice{{rank, 0}, {1, 4}}));
    shares.push_back(Volume(registry.address(), {tcp})
                         .share("model", {sources.back()}, {.rank = rank, .world_size = kRanks}));
    outs.push_back(poisoned_part("w", shape, Slice{{rank / 4 * 4, rank % 4}, {4, 1}}));
    clients.emplace_back(registry.address(), ClientOptions{tcp});
    subscriptions.push_back(clients.back().subscribe("model", {outs.back()}));
  }
  for (std::uint64_t version = 1; version <= 2; ++version) {
    const std::uint64_t requests = clients.front().counters().at("registry_requests");
    for (std::int64_t rank = 0; rank < kRanks; ++rank) {
      shares[rank].update(version, [&] { fill(sources[rank], version); });
    }
    std::vector<Handle<Report>> pulls;
    pulls.reserve(kRanks);
    for (Subscription& subscription : subscriptions)
      pulls.push_back(subscription.pull_async({.min_version = version}));
    shares.back().wait_pulled(kRanks);
    for (std::int64_t rank = 0; rank < kRanks; ++rank) {
      EXPECT_EQ(pulls[rank].wait().version, version);
      EXPECT_TRUE(holds(outs[rank], version));
    }
    EXPECT_LT(clients.front().counters().at("registry_requests") - requests, 16);
  }
}

TEST(Scale, ThousandsOfKeysTakeBoundedRegistryTrafficAndReaderMemory) {
  constexpr std::int64_t kRanks = 16;
  constexpr std::int64_t kKeys = 2048;
  const Registry registry;
  const TransportOptions tcp{.transports = {"tcp"}};
  const Shape shape = {kRanks, 4};
  std::vector<std::vector<Part>> sources(kRanks);
  std::vector<std::vector<Part>> outs(kRanks);
  std::vector<Share> shares;
  std::vector<Client> clients;
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    for (std::int64_t i = 0; i < kKeys; ++i) {
      const std::string key = fmt::format("model.layers.{}.mlp.experts.{}.weight", i / 64, i % 64);
      sources[rank].push_back(source_part(key, shape, Slice{{rank, 0}, {1, 4}}, i));
      outs[rank].push_back(poisoned_part(key, shape, Slice{{rank / 4 * 4, rank % 4}, {4, 1}}));
    }
    shares.push_back(
        Volume(registry.address(), {tcp})
            .share("model", sources[rank], {.rank = rank, .world_size = kRanks, .copy = true}));
    clients.emplace_back(registry.address(), ClientOptions{tcp});
  }
  for (Share& share : shares) share.publish(1);

  const auto heap_bytes = [] {
    const struct mallinfo2 heap = ::mallinfo2();
    return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
  };
  const std::int64_t heap_before = heap_bytes();
  std::vector<Subscription> subscriptions;
  subscriptions.reserve(kRanks);
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    subscriptions.push_back(clients[rank].subscribe("model", outs[rank]));
  }
  const auto registry_bytes_of_a_pull = [&](std::uint64_t version) {
    const std::uint64_t before = registry.counters().at("reply_bytes");
    for (Subscription& subscription : subscriptions) subscription.pull({.version = version});
    return (registry.counters().at("reply_bytes") - before) / kRanks;
  };

  // Each reader gets the keys once, and a small record of each trainer. Sanitizers report a heap of
  // 0.
  EXPECT_LT(registry_bytes_of_a_pull(1), 50'000);
  EXPECT_LT((heap_bytes() - heap_before) / kRanks, 6'000'000);
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    for (std::int64_t i = 0; i < kKeys; ++i) ASSERT_TRUE(holds(outs[rank][i], i));
  }
  for (Share& share : shares) share.publish(2);
  EXPECT_LT(registry_bytes_of_a_pull(2), 1'500);
}

}  // namespace
}  // namespace shardwire::test
