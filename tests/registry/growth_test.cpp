// A call costs the same however many came before it, or come with it.
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <functional>
#include <future>
#include <map>
#include <random>
#include <thread>

#include <fmt/core.h>

#include "core/limits.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records_generated.h"
#include "net/auth/token.hpp"
#include "net/rpc/connection.hpp"
#include "net/rpc/message.hpp"
#include "registry/ranges.hpp"
#include "registry/store.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

constexpr Seconds kLongEnough{60};

TEST(Store, AgreesWithAPlainMap) {
  registry::Store store;
  std::map<std::string, std::uint64_t> revisions;
  std::minstd_rand random(1);
  const auto any_range = [&] {
    std::string key(random() % 6, 'a');
    for (char& letter : key) letter = "ab\xff"[random() % 3];
    return registry::Range{key, random() % 4 != 0};
  };
  for (int step = 0; step < 2000; ++step) {
    registry::Transaction change{.writes = {{any_range().key, {}}}};
    if (const registry::Range erased = any_range(); erased.key.size() > 3) {
      change.erases = {erased};
      std::erase_if(revisions, [&](const auto& entry) { return contains(erased, entry.first); });
    }
    registry::Store::Keys changed;
    ASSERT_TRUE(store.apply(change, 1, changed));
    registry::Range range = any_range();
    range.revision = (revisions[change.writes[0].key] = store.read({}).revision) - (random() % 200);

    const auto found = store.read({.reads = {range}, .epoch = store.epoch()}).ranges.at(0);
    registry::RangeResult wanted;
    for (auto [entry, last] = entries_in(revisions, range); entry != last; ++entry) {
      ++wanted.count;
      wanted.revision = std::max(wanted.revision, entry->second);
      if (entry->second > range.revision) wanted.records.push_back({entry->first});
    }
    ASSERT_EQ(std::pair(found.count, found.revision), std::pair(wanted.count, wanted.revision));
    const auto key = &registry::Record::key;
    ASSERT_TRUE(std::ranges::equal(found.records, wanted.records, {}, key, key));
  }
}

TEST(Store, LooksAtFewOfTheRecordsThatHaveNotChanged) {
  registry::Store store;
  registry::Store::Keys changed;
  registry::Transaction many;
  for (int i = 0; i < 10'000; ++i) many.writes.push_back({fmt::format("a/{}", i), {}});
  store.apply(many, 1, changed);
  const registry::Transaction news{.reads = {{"a/", true, store.read({}).revision}},
                                   .epoch = store.epoch()};
  registry::Transaction one{.writes = {{"a/5000", {}}}};
  store.apply(one, 1, changed);
  const registry::RangeResult found = store.read(news).ranges.at(0);
  EXPECT_EQ(found.count, 10'000);
  EXPECT_EQ(found.records.size(), 1);
  EXPECT_LT(store.records_visited(), 150);
}

class Growth : public OnEitherBackend {
 public:
  /// What the registry sends in answer to `step`.
  std::uint64_t bytes_for(const std::function<void()>& step) const {
    const std::uint64_t before = relay.bytes_from_server();
    step();
    return relay.bytes_from_server() - before;
  }
  [[nodiscard]] std::uint64_t records_under(const std::string& prefix) const {
    return outsider->transact({.reads = {{prefix}}}, Deadline(kLongEnough)).ranges.at(0).count;
  }

  Relay relay{endpoint};
  std::string relayed = address_at(relay.address());
  std::shared_ptr<registry::Directory> outsider =
      registry::open_directory(address(), {nullptr, net::resolve_token("")});
  Client client{address()};
};
INSTANTIATE_TEST_SUITE_P(, Growth, both_backends(), backend_name);

std::vector<Part> shard_rows(std::int64_t first, std::int64_t last, std::int64_t of,
                             std::uint64_t seed) {
  std::vector<Part> parts;
  for (std::int64_t row = first; row < last; ++row) {
    parts.push_back(source_part("w", {of, 2}, Slice{{row, 0}, {1, 2}}, seed));
  }
  return parts;
}

TEST_P(Growth, APutReadsNoMoreForTheShardsBeforeIt) {
  constexpr std::int64_t kRows = 400;
  Volume volume(relayed);
  Volume other(address());
  for (const std::uint64_t version : {1, 2}) {
    const auto put = [&](Volume& on, std::int64_t first, std::int64_t last) {
      on.put_batch(shard_rows(first, last, kRows, version), {.version = version});
    };
    put(volume, 0, 2);
    put(other, 2, 4);
    const std::uint64_t early = bytes_for([&] { put(volume, 4, 5); });
    put(volume, 5, 200);
    put(other, 200, kRows - 2);
    EXPECT_LT(bytes_for([&] { put(volume, kRows - 2, kRows - 1); }), early * 3 / 2);
    put(volume, kRows - 1, kRows);
    EXPECT_TRUE(holds({"", client.get("w")}, version));
  }
  EXPECT_EQ(volume.counters().at("publications") + other.counters().at("publications"), kRows);

  const auto refuses = [&](const std::string& words, const Part& part, const PutOptions& options) {
    return fails_with(ErrorCode::InvalidArgument, {words}, [&] { volume.put(part, options); });
  };
  const Part row = shard_rows(7, 8, kRows, 3).front();
  EXPECT_TRUE(refuses("versions must rise", row, {.version = 1}));
  EXPECT_TRUE(refuses("needs a version above 2", row, {}));
  EXPECT_TRUE(refuses("other contents", row, {.version = 2}));
  EXPECT_TRUE(refuses("version 2 is int32", shard_rows(7, 8, 8, 2).front(), {.version = 2}));
  client.delete_key("w");
  EXPECT_EQ(records_under("k/") + records_under("t/"), 0);
}

TEST_P(Growth, ReplicasOfAnIncompleteVersionAreSeldomRead) {
  constexpr std::int64_t kRows = 32;
  std::array volumes = {Volume(address()), Volume(address())};
  volumes[0].put(source_part("w", {kRows, 2}), {.version = 1});
  const auto requests = [&] { return volumes[1].counters().at("registry_requests"); };
  const std::uint64_t before = requests();
  for (const Part& row : shard_rows(0, kRows, kRows, 2)) {
    EXPECT_EQ(client.info("w").version, 1);
    for (Volume& volume : volumes) volume.put(row, {.version = 2});
  }
  // Two for each put, and one each time that the gap may have closed. It halves between those.
  EXPECT_LE(requests() - before, (2 * kRows) + 8);
  EXPECT_EQ(volumes[0].counters().at("publications"), kRows);
}

TEST(Shards, OnlyThoseInTheMemoryThatIsPutAgainEndAtOnce) {
  const Registry registry;
  Volume volume(registry.address());
  std::vector<std::int32_t> matrix(64);
  const auto block = [&](std::int64_t row, std::int64_t column, const Shape& shape) {
    return Part{"w",
                {.data = &matrix[(row * 8) + column],
                 .dtype = DType::Int32,
                 .shape = shape,
                 .strides = {8, 1}},
                Slice{{row, column}, shape},
                Shape{8, 8}};
  };
  const auto left_after = [&](const Part& part, std::uint64_t version) {
    volume.put(part, {.version = version, .copy = false});
    return volume.counters().at("publications");
  };
  for (std::int64_t column = 0; column < 8; ++column) left_after(block(0, column, {8, 1}), 1);
  EXPECT_EQ(left_after(block(0, 7, {8, 1}), 2), 8);
  EXPECT_EQ(left_after(block(2, 0, {2, 3}), 2), 6);
  EXPECT_EQ(left_after(block(5, 4, {1, 2}), 2), 5);
  EXPECT_EQ(left_after(block(5, 5, {3, 1}), 3), 5);
  EXPECT_EQ(left_after(block(3, 0, {1, 8}), 3), 2);
}

TEST(Shards, OneBeyondTheLimitIsRefusedWithoutReadingTheOthers) {
  const Registry registry;
  Volume volume(registry.address());
  volume.put_batch(shard_rows(0, 2, 4, 1));
  // They stand for the shards of other volumes, and no put could decode them.
  registry::Transaction others;
  for (std::uint64_t i = 3; i < kMaxShardsPerKey; ++i) {
    others.writes.push_back({engine::record_keys::put("w", PublicationId{~i}), {}});
  }
  others.writes.push_back({engine::record_keys::tallies("w") + "0",
                           net::encode(record::TallyT{.shards = others.writes.size()})});
  const auto outsider =
      registry::open_directory(registry.address(), {nullptr, net::resolve_token("")});
  outsider->transact(std::move(others), Deadline(kLongEnough));
  volume.put_batch(shard_rows(2, 3, 4, 1));
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"'w'", "65536"},
                         [&] { volume.put_batch(shard_rows(3, 4, 4, 1)); }));
  EXPECT_LT(registry.counters().at("reply_bytes"), 10'000);
}

TEST_P(Growth, AWaitForPullsReadsNoMoreForTheSubscriptionsThatHaveClosed) {
  Share share = Volume(relayed).share("model", {source_part("w", {4})});
  share.publish(1);
  const auto cycle = [&] {
    Subscription subscription = client.subscribe("model", {poisoned_part("w", {4})});
    subscription.pull();
    return bytes_for([&] { share.wait_pulled(1); });
  };
  const std::uint64_t first = cycle();
  for (int i = 0; i < 50; ++i) cycle();
  // The closed ones are swept at random.
  EXPECT_TRUE(eventually([&] { return cycle() < 2 * first; }));
  EXPECT_GT(client.survey().readers.size(), 50);
}

TEST(ClosedObjects, AWaitThatFallsBehindCountsPullsThatWereSweptMeanwhile) {
  const Registry registry;
  Relay relay(registry.address());
  Share share = Volume(relay.address()).share("model", {source_part("w", {4})});
  share.publish(1);
  Client client(registry.address());
  const auto pulled = [&] {
    Subscription subscription = client.subscribe("model", {poisoned_part("w", {4})});
    subscription.pull();
    return subscription;
  };
  auto counted = std::async(std::launch::async, [&] { share.wait_pulled(2, kLongEnough); });
  // The other one follows the name.
  ASSERT_TRUE(eventually([&] { return registry.counters().at("waiting_requests") == 2; }));
  relay.cut(true);
  std::this_thread::sleep_for(20ms);
  {
    const std::array together = {pulled(), pulled()};
  }
  const auto outsider =
      registry::open_directory(registry.address(), {nullptr, net::resolve_token("")});
  const auto is_swept = [&] {
    pulled();
    const auto all =
        outsider->transact({.reads = {{"p/"}}}, Deadline(kLongEnough)).ranges.at(0).records;
    return std::ranges::count_if(all, [](const registry::Record& record) {
             return record.key.find("/r/") != std::string::npos;
           }) == 1;
  };
  ASSERT_TRUE(eventually(is_swept));
  relay.cut(false);
  EXPECT_NO_THROW(counted.get());
}

TEST(ClosedObjects, LeaveNoRequestWaitingInTheRegistry) {
  const Registry registry;
  Volume volume(registry.address());
  Client client(registry.address());
  const auto waiting = [&] { return registry.counters().at("waiting_requests"); };
  for (int i = 0; i < 20; ++i) {
    const std::string name = fmt::format("model{}", i);
    Share share = volume.share(name, {source_part("w", {4})});
    Subscription subscription = client.subscribe(name, {poisoned_part("w", {4})});
    const auto pull = subscription.pull_async();
    ASSERT_TRUE(eventually([&] { return waiting() == 2; }));
    subscription.close();
    share.close();
    client.keys();
    ASSERT_EQ(waiting(), 0);
  }
}

TEST_P(Growth, AFirstConnectionThatFailsLateIsMadeAgain) {
  relay.cut(true);
  // On the embedded registry, the first two are for the token, and the third opens the session.
  relay.lose_answer(on_etcd() ? 1 : 3);
  auto opening = std::async(std::launch::async, [&] { return Client(relayed); });
  EXPECT_EQ(opening.wait_for(1200ms), std::future_status::timeout);
  relay.cut(false);
  EXPECT_EQ(opening.get().num_keys(), 0);
}

TEST_P(Growth, ARankJoinsWithoutReadingThoseBeforeIt) {
  constexpr std::int64_t kRanks = 24;
  Volume volume(address());
  Volume measured(relayed);
  std::vector<Share> shares;
  const auto join = [&](Volume& on) {
    const std::int64_t rank = std::ssize(shares);
    return bytes_for([&] {
      shares.push_back(on.share("model", shard_rows(rank, rank + 1, kRanks, 1),
                                {.rank = rank, .world_size = kRanks}));
      shares.back().publish(1);
    });
  };
  join(volume);
  const std::uint64_t early = join(measured);
  shares.back().close();  // Otherwise the last would complete the run, and read all its ranks.
  while (std::ssize(shares) < kRanks - 1) join(volume);
  EXPECT_LT(join(measured), early * 3 / 2);
}

TEST(Crowd, AllRanksJoinARegistryThatIsStoppedAgainAndAgain) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  constexpr std::int64_t kRanks = 16;  // Threads are costly under a sanitizer.
#else
  constexpr std::int64_t kRanks = 256;
#endif
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  if (files.rlim_max < 40 * kRanks) GTEST_SKIP() << "`ulimit -Hn` is below " << 40 * kRanks;
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);

  PeerProcess host("", "tcp");
  const std::string address = host.ask("registry");
  host.freeze();
  std::vector<std::future<Share>> joining;
  joining.reserve(kRanks);
  for (std::int64_t rank = 0; rank < kRanks; ++rank) {
    joining.push_back(std::async(std::launch::async, [&, rank] {
      Share share = Volume(address, {{.transports = {"tcp"}}})
                        .share("model", shard_rows(rank, rank + 1, kRanks, 1),
                               {.rank = rank, .world_size = kRanks});
      share.publish(1);
      return share;
    }));
  }
  std::vector<Share> shares;
  for (std::future<Share>& rank : joining) {
    while (rank.wait_for(0ms) != std::future_status::ready) {
      std::this_thread::sleep_for(10ms);
      host.thaw();
      std::this_thread::sleep_for(10ms);
      host.freeze();
    }
    shares.push_back(rank.get());
  }
  host.thaw();
  // Before any reader has looked, the ranks themselves have recorded that the run is complete.
  const auto outsider = registry::open_directory(address, {nullptr, net::resolve_token("")});
  const registry::Range completed{engine::record_keys::completed("model")};
  EXPECT_EQ(outsider->transact({.reads = {completed}}, Deadline(kLongEnough)).ranges.at(0).count,
            1);
  EXPECT_TRUE(holds({"", Client(address).get("model/w")}, 1));
}

}  // namespace
}  // namespace shardwire::test
