#include "registry/directory.hpp"

#include <sys/wait.h>

#include <csignal>
#include <future>

#include <fmt/core.h>

#include "core/random.hpp"
#include "net/auth/token.hpp"
#include "net/rpc/connection.hpp"
#include "net/rpc/message.hpp"
#include "registry/stored_generated.h"
#include "registry/tombstones.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"

namespace shardwire::registry {
namespace {

using test::eventually;
using test::fails_with;
using test::Setting;
using Keys = std::vector<std::string>;

std::shared_ptr<Directory> open_at(const std::string& address, const std::string& token = "") {
  return open_directory(address, {nullptr, net::resolve_token(token)});
}

Keys keys_in(Directory& directory, const Range& range, std::uint64_t epoch = 0) {
  const Result result =
      directory.transact({.reads = {range}, .epoch = epoch}, Deadline(Seconds(60)));
  Keys found;
  for (const Record& record : result.ranges[0].records) found.push_back(record.key);
  return found;
}

Bytes noise(std::size_t size) {
  Bytes bytes(size);
  fill_random(bytes);
  return bytes;
}

class Directories : public test::OnEitherBackend {
 public:
  [[nodiscard]] std::shared_ptr<Directory> open() const { return open_at(address()); }
  [[nodiscard]] Keys keys(const Range& range, std::uint64_t epoch = 0) const {
    return keys_in(*directory, range, epoch);
  }
  [[nodiscard]] Record record(const std::string& key) const {
    return directory->transact({.reads = {{key, false}}}, deadline).ranges.at(0).records.at(0);
  }

  std::shared_ptr<Directory> directory = open();
  Deadline deadline{Seconds(120)};
};
INSTANTIATE_TEST_SUITE_P(, Directories, test::both_backends(), test::backend_name);

TEST_P(Directories, ReadsRangesAndOnlyWhatChanged) {
  const Result first =
      directory->transact({.writes = {{"a", {1}}, {"ab", {2}}, {"b", {3}}}}, deadline);
  directory->transact({.writes = {{"ac", {4}}}}, deadline);
  EXPECT_EQ(keys({"a"}), (Keys{"a", "ab", "ac"}));
  EXPECT_EQ(keys({"a", false}), Keys{"a"});
  EXPECT_EQ(keys({"a", true, first.revision}, first.epoch), Keys{"ac"});
  EXPECT_EQ(keys({"a", true, first.revision}, first.epoch + 1).size(), 3);
  directory->transact({.erases = {{"a"}}}, deadline);
  EXPECT_EQ(keys({""}), Keys{"b"});
}

TEST_P(Directories, AFailedConditionChangesNothing) {
  const Transaction create{.conditions = {{"lock"}}, .writes = {{"lock/1", {}}}};
  const Result created = directory->transact(create, deadline);
  EXPECT_TRUE(created.committed);
  EXPECT_FALSE(
      directory->transact({.conditions = {{"lock"}}, .erases = {{""}}}, deadline).committed);
  EXPECT_EQ(keys({""}).size(), 1);
  const Transaction swap{.conditions = {{"lock/1", false, created.revision}}, .erases = {{""}}};
  EXPECT_TRUE(directory->transact(swap, deadline).committed);
  EXPECT_TRUE(keys({""}).empty());
}

TEST_P(Directories, RecordsEndWithTheirWriterUnlessDurable) {
  auto writer = open();
  writer->transact({.writes = {{"k/durable", {}, true}, {"k/own", {}}, {"k/taken", {}}}}, deadline);
  const Result seen =
      directory->transact({.writes = {{"k/taken", {}}}, .reads = {{"k/"}}}, deadline);
  auto change =
      std::async(std::launch::async, [&] { directory->await_change({{"k/"}}, seen, deadline); });
  writer->transact({.writes = {{"elsewhere", {}}}}, deadline);
  EXPECT_EQ(change.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  writer.reset();
  change.get();
  EXPECT_EQ(keys({""}), (Keys{"k/durable", "k/taken"}));
}

TEST_P(Directories, AWriteOutlastsAnEraseThatComesWithIt) {
  const std::string odd("k/\0\xff", 4);
  directory->transact({.writes = {{"k/a", {}}, {"k/b", {}}, {"k/c", {}}, {"l", {}}}}, deadline);
  directory->transact({.erases = {{"k/"}}, .writes = {{"k/b", {1}}, {odd, {}}, {"k/b", {2}}}},
                      deadline);
  EXPECT_EQ(keys({""}), (Keys{odd, "k/b", "l"}));
  EXPECT_EQ(keys({odd}), Keys{odd});
  EXPECT_EQ(record("k/b").value, Bytes{2});
}

TEST_P(Directories, TakesLongValuesAndLargeBatches) {
  Transaction batch{.writes = {{"long", noise(5 << 20)}}};
  for (int i = 0; i < 500; ++i) {
    batch.writes.push_back({fmt::format("k/{:03}", i), noise(i * 10)});
    batch.reads.push_back({batch.writes.back().key, false});
  }
  const auto writer = open();
  const Result written = writer->transact(batch, deadline);
  for (std::size_t i = 0; i < batch.reads.size(); ++i) {
    ASSERT_TRUE(written.ranges.at(i).records.at(0).value == batch.writes[i + 1].value) << i;
  }
  EXPECT_TRUE(record("long").value == batch.writes.front().value);
  EXPECT_EQ(keys({"k/"}).size(), 500);

  batch.reads.resize(300);
  writer->transact({.erases = batch.reads, .writes = {{"k/new", {}}}}, deadline);
  EXPECT_EQ(keys({"k/"}).size(), 201);
  writer->transact({.erases = {{"k/"}}, .writes = {{"long", {1}}}}, deadline);
  EXPECT_EQ(keys({""}), Keys{"long"});
  if (!etcd) return;
  const auto pieces = etcd->gateway()->commit({.gets = {{etcd::Span::of_prefix("/job/values/")}}});
  EXPECT_EQ(pieces.found.at(0).count, 0);
}

TEST_P(Directories, ConditionsMakeACounterExact) {
  const auto add_ten = [this](const std::string& key) {
    const auto mine = open();
    Result seen = mine->transact({.reads = {{key, false}}}, deadline);
    for (int added = 0; added < 10; added += seen.committed ? 1 : 0) {
      const RangeResult range = seen.ranges[0];
      const std::uint8_t next = range.records.empty() ? 1 : range.records[0].value[0] + 1;
      const Record written{key, {next}, true, Keeper::Writer, key == "dated" ? next : 0U};
      seen = mine->transact({.conditions = {{key, false, range.revision}},
                             .writes = {written},
                             .reads = {{key, false}}},
                            deadline);
    }
  };
  for (const char* key : {"plain", "dated"}) {
    auto other = std::async(std::launch::async, add_ten, key);
    add_ten(key);
    other.get();
    EXPECT_EQ(record(key).value, Bytes{20}) << key;
  }
}

TEST_P(Directories, ARestartLosesNothingThatItsKeepersHave) {
  const auto writer = open();
  const Record common{"common", {1}, true, Keeper::WriterAndReaders};
  writer->transact(
      {.writes = {common, {"erased", {}}, {"lost", {}, true, Keeper::Nobody}, {"own", {}}}},
      deadline);
  const Result before = writer->transact({.writes = {{"kept", {}, true}}}, deadline);
  open()->transact({.writes = {{"common", {2}, true, Keeper::WriterAndReaders}}}, deadline);
  EXPECT_EQ(record("common").value, Bytes{2});

  stop();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {endpoint}, [&] {
    writer->transact({.erases = {{"erased"}}, .writes = {{"late", {}}}, .patient = false},
                     deadline);
  }));
  auto patient = std::async(std::launch::async, [&] {
    return writer->transact({.conditions = {{"new"}}, .writes = {{"new", {}}}}, deadline);
  });
  EXPECT_EQ(patient.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  start_afresh();
  const Result after = patient.get();
  EXPECT_TRUE(after.committed);
  EXPECT_NE(after.epoch, before.epoch);
  EXPECT_GT(after.revision, before.revision);
  EXPECT_EQ(keys({""}), (Keys{"common", "kept", "late", "new", "own"}));
  EXPECT_EQ(record("common").value, Bytes{2});
  EXPECT_EQ(record("kept").revision, before.revision);
}

TEST_P(Directories, ALostAnswerCostsNeitherTheCallNorTheSession) {
  test::Relay relay(endpoint);
  const auto writer = open_at(address_at(relay.address()));
  const Result first = writer->transact({.writes = {{"a", {}}}}, deadline);
  relay.lose_answer(1);
  writer->transact({.writes = {{"b", {}}}}, deadline);
  EXPECT_EQ(keys({""}), (Keys{"a", "b"}));
  EXPECT_EQ(record("a").revision, first.revision);
}

TEST_P(Directories, APartitionedWriterIsDroppedAndComesBack) {
  test::Relay relay(endpoint);
  const auto writer = [&] {
    const Setting limit("SHARDWIRE_SILENCE_LIMIT", "2");
    return open_at(address_at(relay.address()));
  }();
  std::promise<Keys> forbidden;
  writer->when_forbidden([&](const Keys& ended) { forbidden.set_value(ended); });
  forbid_return(*directory, "k/put again", deadline);
  writer->transact({.writes = {{"k/deleted/1", {}}, {"k/put again", {}}}}, deadline);
  relay.cut(true);
  EXPECT_TRUE(eventually([&] { return keys({"k/"}).empty(); }));
  forbid_return(*directory, "k/deleted/", deadline);
  relay.cut(false);
  EXPECT_EQ(forbidden.get_future().get(), Keys{"k/deleted/1"});
  EXPECT_EQ(keys_in(*writer, {"k/"}), Keys{"k/put again"});
}

TEST_P(Directories, AWrongTokenOrAVacantAddressFailsAtOnce) {
  EXPECT_TRUE(
      fails_with(ErrorCode::AuthFailed, {"SHARDWIRE_TOKEN"}, [&] { open_at(address(), "wrong"); }));
  stop();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {endpoint, "refused"}, [&] { open_at(address()); }));
}

TEST(Tombstones, AreBounded) {
  const Registry registry;
  const auto directory = open_at(registry.address());
  const Deadline deadline(Seconds(120));
  for (int i = 0; i < 3000; ++i) forbid_return(*directory, fmt::format("{:04}", i), deadline);
  const Keys kept = keys_in(*directory, {""});
  EXPECT_GE(kept.size(), 1024);
  EXPECT_LT(kept.size(), 2500);
  EXPECT_EQ(kept.back(), "~/2999");
}

TEST(Tombstones, AHolderThatStaysAwayIsForgottenInTheEnd) {
  const Registry registry;
  const auto directory = open_at(registry.address());
  const Deadline deadline(Seconds(120));
  Transaction history{.writes = {{std::string(kHolders) + "crashed", {}, true}}};
  for (std::size_t i = 0; i < kMostTombstones - 2000; ++i) {
    history.writes.push_back({fmt::format("~/old{}", i), {}, true, Keeper::Nobody});
  }
  directory->transact(std::move(history), deadline);
  int deletes = 0;
  // Any delete may prune, so none may follow the one that forgets the holder.
  while (!keys_in(*directory, {std::string(kHolders)}).empty()) {
    ASSERT_EQ(forbid_return(*directory, std::to_string(deletes), deadline).absent_holders.size(),
              1);
    ASSERT_LT(++deletes, 4000);
  }
  EXPECT_GT(deletes, 2000);
  EXPECT_EQ(keys_in(*directory, {"~/"}).size(), 1024);
  EXPECT_TRUE(forbid_return(*directory, "later", deadline).absent_holders.empty());
}

TEST(Etcd, AddressesAndSettingsAreChecked) {
  const etcd::Address address = etcd::parse_address("etcds://a:1,[::1]:2/x/y/");
  EXPECT_EQ(address.endpoints.at(1).text(), "[::1]:2");
  EXPECT_EQ(address.prefix, "/x/y/");
  EXPECT_TRUE(address.tls);
  EXPECT_EQ(etcd::parse_address("etcd://a:1").prefix, "/shardwire/");
  for (const char* text : {"etcd://", "etcd://a/x", "etcd://a:1,/x", "etcd://me:hunter2@a:1/x"}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {}, [&] { check_address(text); })) << text;
    EXPECT_FALSE(fails_with(ErrorCode::InvalidArgument, {"hunter2"}, [&] { check_address(text); }));
  }
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"redis"}, [] { check_address("redis://a:1"); }));

  const Registry other;
  const auto connect = [&] { open_at("etcd://" + other.address()); };
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {other.address()}, connect));
  for (const char* name : {"SHARDWIRE_ETCD_CACERT", "SHARDWIRE_ETCD_KEY", "SHARDWIRE_ETCD_USER",
                           "SHARDWIRE_SILENCE_LIMIT"}) {
    const Setting wrong(name, "/nowhere");
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {name}, connect));
  }
}

TEST(Etcd, HoldsNoSecretAndIsNotTrusted) {
  const test::EtcdCluster cluster;
  const Deadline deadline(Seconds(120));
  const std::string token = "a very secret token";
  auto directory = open_at(cluster.address(), token);
  directory->transact({.writes = {{"good", {1}}, {"flipped", {2}}, {"long", noise(5000)}}},
                      deadline);

  const auto outsider = cluster.gateway();
  etcd::Txn forgery{.puts = {{"/job/records/lock", "short"}}};
  const etcd::TxnResult all = outsider->commit({.gets = {{etcd::Span::of_prefix("/")}}});
  for (etcd::KeyValue entry : all.found.at(0).entries) {
    EXPECT_EQ((entry.key + entry.value).find(token), std::string::npos);
    if (entry.key.ends_with("good")) forgery.puts.push_back({entry.key + "-copy", entry.value});
    if (entry.key.ends_with("flipped") || entry.key.starts_with("/job/values/")) {
      ++entry.value.back();
      forgery.puts.push_back({entry.key, entry.value});
    }
  }
  ASSERT_EQ(forgery.puts.size(), 4);
  outsider->commit(forgery);
  EXPECT_EQ(keys_in(*directory, {""}), Keys{"good"});
  const Result locked = directory->transact(
      {.conditions = {{"lock"}}, .writes = {{"lock/1", {}}}, .reads = {{.count_only = true}}},
      deadline);
  EXPECT_TRUE(locked.committed);
  EXPECT_EQ(locked.ranges[0].count, 2);

  outsider->commit({.puts = {{"/job/epoch", std::string(64, 'x')}}});
  EXPECT_EQ(keys_in(*directory, {""}), (Keys{"flipped", "good", "lock/1", "long"}));
  // The next job may have another token.
  directory.reset();
  EXPECT_TRUE(keys_in(*open_at(cluster.address(), "another"), {""}).empty());
}

TEST(Etcd, ALongValuesDigestIsNoSeal) {
  const test::EtcdCluster cluster;
  const auto directory = open_at(cluster.address());
  const Bytes value = net::encode(stored::RecordT{.value = noise(2000)});
  directory->transact({.writes = {{"long", value}}}, Deadline(Seconds(120)));

  const auto outsider = cluster.gateway();
  const etcd::KeyValue entry =
      outsider->commit({.gets = {{etcd::Span::of_prefix("/job/records/")}}})
          .found.at(0)
          .entries.at(0);
  const Bytes head(entry.value.begin() + 32, entry.value.end());
  const Bytes digest = net::decode<stored::RecordT>(head).digest;
  outsider->commit(
      {.puts = {{entry.key,
                 std::string(digest.begin(), digest.end()).append(value.begin(), value.end())}}});
  EXPECT_TRUE(keys_in(*directory, {""}).empty());
}

/// A value in etcd as release 0.1 seals it, in epoch 7.
std::string sealed_by_0_1(const std::string& key, const Bytes& payload) {
  const int epoch = key.starts_with("/job/records/") ? 7 : 0;
  const std::string text(payload.begin(), payload.end());
  const std::string message =
      fmt::format("shardwire etcd seal {} {} {}{}", epoch, key.size(), key, text);
  const Bytes seal = net::sign(net::resolve_token(""), Bytes(message.begin(), message.end()));
  return std::string(seal.begin(), seal.end()) + text;
}

TEST(Etcd, AnotherReleaseIsRefusedWhileItLivesAndItsRecordsAreNeverRead) {
  const test::EtcdCluster cluster;
  const auto other = cluster.gateway();
  const auto put = [&](const std::string& key, const Bytes& payload) {
    other->commit({.puts = {{key, sealed_by_0_1(key, payload)}}});
  };
  put("/job/epoch", net::encode(stored::EpochT{.id = 7}));
  put("/job/records/old", net::encode(stored::RecordT{.durable = true}));
  const auto connect = [&] { open_at(cluster.address()); };
  const auto count = [&] {
    return other->commit({.gets = {{etcd::Span::of_prefix("/job/")}}}).found.at(0).count;
  };
  const std::string ours = "this process release";
  put("/job/sessions/1", {});
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"/job/", "runs release 0.1 ", ours}, connect));
  put("/job/sessions/1", {44, 1, 9, 3});
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"release 3.9 (protocol 300)", ours}, connect));
  put("/job/sessions/1", {1});
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"another token"}, connect));
  EXPECT_EQ(count(), 3);

  other->commit({.deletes = {etcd::Span::of_key("/job/sessions/1")}});
  const auto directory = open_at(cluster.address());
  EXPECT_EQ(keys_in(*directory, {""}), Keys{});

  // 0.1 stays out of a prefix that has sessions, if it can unseal neither them nor the epoch.
  const etcd::TxnResult all = other->commit({.gets = {{etcd::Span::of_prefix("/job/")}}});
  ASSERT_EQ(all.found.at(0).count, 2);
  for (const etcd::KeyValue& entry : all.found.at(0).entries) {
    const Bytes payload(entry.value.begin() + 32, entry.value.end());
    EXPECT_NE(entry.value, sealed_by_0_1(entry.key, payload)) << entry.key;
    if (entry.key == "/job/epoch") continue;
    const net::Release release = net::Release::ours();
    EXPECT_EQ(payload, (Bytes{net::kProtocol, 0, release.minor, release.major}));
  }
}

TEST(Etcd, AWatchEndsWithAChangeAndAForkedChildDoesNotKeepIt) {
  const test::EtcdCluster cluster;
  const auto gateway = cluster.gateway();
  const auto watch = gateway->watch(etcd::Span::of_key("/watched"));
  const pid_t child = ::fork();
  if (child == 0) ::_exit(::shutdown(watch->socket(), SHUT_RDWR) == 0 ? 1 : 0);
  int status = -1;
  ::waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);

  const auto is_stirred_by = [&](const std::string& key) {
    gateway->commit({.puts = {{key, "value"}}});
    return watch->has_more();
  };
  for (int i = 0; i < 5; ++i) EXPECT_FALSE(is_stirred_by("/other"));
  EXPECT_TRUE(eventually([&] { return is_stirred_by("/watched"); }));
}

TEST(Etcd, AWaitForAFrozenMemberEndsAtItsLimitOrWhenAnotherThreadSays) {
  const test::EtcdCluster cluster;
  ::kill(cluster.pid(), SIGSTOP);
  ::waitpid(cluster.pid(), nullptr, WUNTRACED);
  etcd::Poller poller;
  const auto gives_up = [&](Clock::duration patience) {
    etcd::Http http({net::HostPort::parse(cluster.endpoint()), nullptr, patience, &poller});
    return fails_with(ErrorCode::PeerLost, {"does not answer"}, [&] { http.post("/", "", ""); });
  };
  const auto start = Clock::now();
  EXPECT_TRUE(gives_up(std::chrono::milliseconds(200)));
  EXPECT_GE(Clock::now() - start, std::chrono::milliseconds(200));

  auto waiting = std::async(std::launch::async, gives_up, std::chrono::seconds(120));
  EXPECT_EQ(waiting.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  poller.end_by(Clock::now());
  EXPECT_EQ(waiting.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  EXPECT_TRUE(waiting.get());
}

TEST(Etcd, TakesCertificatesAndALogin) {
  test::EtcdCluster cluster(1, true);
  cluster.require_login("trainer", "hunter2");
  const auto connect = [&] { open_at(cluster.address()); };
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"SHARDWIRE_ETCD_CACERT"}, connect));
  const Setting authority("SHARDWIRE_ETCD_CACERT", cluster.folder() / "ca.pem");
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"SHARDWIRE_ETCD_CERT"}, connect));
  const Setting certificate("SHARDWIRE_ETCD_CERT", cluster.folder() / "client.pem");
  const Setting key("SHARDWIRE_ETCD_KEY", cluster.folder() / "client.key");
  const std::string port = cluster.endpoint().substr(cluster.endpoint().find(':'));
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"mismatch"},
                         [&] { open_at("etcds://localhost" + port); }));
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"SHARDWIRE_ETCD_USER"}, connect));
  const Setting user("SHARDWIRE_ETCD_USER", "trainer");
  {
    const Setting password("SHARDWIRE_ETCD_PASSWORD", "hunter3");
    EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"SHARDWIRE_ETCD_PASSWORD"}, connect));
    EXPECT_FALSE(fails_with(ErrorCode::AuthFailed, {"hunter"}, connect));
  }
  const Setting password("SHARDWIRE_ETCD_PASSWORD", "hunter2");
  EXPECT_TRUE(
      fails_with(ErrorCode::AuthFailed, {"permission"}, [&] { open_at(cluster.address() + "2"); }));

  const Deadline deadline(Seconds(120));
  const auto directory = open_at(cluster.address());
  const Result seen =
      directory->transact({.writes = {{"long", noise(2 << 20)}}, .reads = {{"k"}}}, deadline);
  auto change =
      std::async(std::launch::async, [&] { directory->await_change({{"k"}}, seen, deadline); });
  EXPECT_EQ(change.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  open_at(cluster.address())->transact({.writes = {{"k", {}, true}}}, deadline);
  EXPECT_EQ(change.wait_for(std::chrono::seconds(20)), std::future_status::ready);
  // A restart ends all logins, and keeps the records.
  cluster.kill();
  cluster.start();
  EXPECT_EQ(keys_in(*directory, {""}), (Keys{"k", "long"}));
}

}  // namespace
}  // namespace shardwire::registry
