// Processes that come back to a registry which has gone on without them.
#include "net/auth/token.hpp"
#include "net/rpc/connection.hpp"
#include "registry/tombstones.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

using Names = std::vector<std::string>;

class Returns : public OnEitherBackend {
 public:
  Volume volume_behind_relay() const {
    const Setting limit("SHARDWIRE_SILENCE_LIMIT", "2");
    return Volume(address_at(relay.address()));
  }

  void cut_until_dropped() {
    relay.cut(true);
    EXPECT_TRUE(eventually([&] { return client.keys().empty(); }));
  }

  Relay relay{endpoint};
  Client client{address()};
};
INSTANTIATE_TEST_SUITE_P(, Returns, both_backends(), backend_name);

TEST_P(Returns, AKeyStaysDeletedThoughItsVolumeIsBackBeforeTheDeleter) {
  Volume volume = volume_behind_relay();
  volume.put_batch({source_part("deleted", {1}), source_part("kept", {1})});
  cut_until_dropped();
  Relay deleters_relay(endpoint);
  Client deleter(address_at(deleters_relay.address()));
  deleter.delete_key("deleted");
  deleters_relay.cut(true);
  stop();
  start_afresh();
  relay.cut(false);
  client.wait("kept", Seconds(60));
  EXPECT_FALSE(client.exists("deleted"));
  volume.put(source_part("later", {1}));
  deleters_relay.cut(false);
  EXPECT_TRUE(eventually([&] { return !client.exists("deleted"); }));
  EXPECT_EQ(client.keys(), (std::vector<std::string>{"kept", "later"}));
  EXPECT_TRUE(eventually([&] { return volume.counters().at("publications") == 2; }));
}

TEST_P(Returns, AVolumeThatOnlyTheRegistryCannotReachIsToldOfADelete) {
  Volume volume = volume_behind_relay();
  volume.put_batch({source_part("deleted", {1}), source_part("kept", {1})});
  cut_until_dropped();
  Client(address()).delete_key("deleted");
  EXPECT_EQ(volume.counters().at("publications"), 1);
  stop();
  start_afresh();
  relay.cut(false);
  client.wait("kept", Seconds(60));
  EXPECT_EQ(client.keys(), Names{"kept"});
}

/// A volume in another process, which holds "deleted" and "kept" and is frozen.
class FrozenOwner : public OnEitherBackend {
 public:
  FrozenOwner() {
    owner.run("put deleted 4 4 1:R 0 copy 1");
    owner.run("put kept 4 4 1:R 0 copy 1");
    owner.freeze();
    EXPECT_TRUE(eventually([&] { return client.keys().empty(); }));
  }

  /// Enough that the list of deletes is pruned, except once in 13,000 times.
  static void delete_many_others(Client& deleter) {
    for (int i = 0; i < 1024 + 600; ++i) deleter.delete_key("other/" + std::to_string(i));
  }

  [[nodiscard]] std::uint64_t records_under(std::string_view prefix) const {
    const auto directory = registry::open_directory(address(), {.token = net::resolve_token({})});
    const registry::Range range{std::string(prefix)};
    return directory->transact({.reads = {range}}, Deadline(Seconds(60))).ranges.at(0).count;
  }

  void expect_only_the_kept_key_back() {
    owner.thaw();
    client.wait("kept", Seconds(60));
    EXPECT_EQ(client.keys(), Names{"kept"});
    EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {}, [&] { client.get("deleted"); }));
    EXPECT_TRUE(holds({"", client.get("kept")}, 1));
  }

  Client client{address()};
  Setting limit{"SHARDWIRE_SILENCE_LIMIT", "2"};
  PeerProcess owner{address(), "tcp"};
  Setting usual_limit{"SHARDWIRE_SILENCE_LIMIT", ""};
};
INSTANTIATE_TEST_SUITE_P(, FrozenOwner, both_backends(), backend_name);

TEST_P(FrozenOwner, ADeleteIsKeptHoweverManyFollowIt) {
  {
    Client deleter(address());
    EXPECT_FALSE(deleter.delete_key("deleted")) << "no owner has confirmed it";
    delete_many_others(deleter);
  }
  expect_only_the_kept_key_back();
}

TEST_P(FrozenOwner, AnotherVolumeRemembersADeleteForTheDeleterAndTheRegistry) {
  Volume other(address());
  other.put(source_part("passing", {1}));
  Client(address()).delete_key("deleted");
  stop();
  start_afresh();
  client.wait("passing", Seconds(60));
  EXPECT_TRUE(Client(address()).delete_key("passing"));
  expect_only_the_kept_key_back();
}

TEST_P(FrozenOwner, OneThatCannotLearnWhatWasDeletedBringsNothingBack) {
  stop();
  start_afresh();
  client.delete_key("deleted");
  while (records_under(registry::kTombstonesPruned) == 0) delete_many_others(client);
  owner.thaw();
  owner.run("put later 4 4 1:R 0 copy 1");
  EXPECT_EQ(client.keys(), Names{"later"});
}

TEST_P(FrozenOwner, NoRecordIsLeftOfOneThatIsKilledOrCloses) {
  Volume other(address());
  other.put(source_part("w", {1}));
  EXPECT_EQ(records_under(registry::kHolders), 2);
  other.close();
  EXPECT_TRUE(eventually([&] { return records_under(registry::kHolders) == 1; }));
  owner.kill();
  client.delete_key("deleted");
  EXPECT_EQ(records_under(registry::kHolders), 0);
}

TEST(FrozenOwners, OneOfMemoryInPlaceCostsAPutOneDialLimit) {
  const Registry registry;
  const Setting limit("SHARDWIRE_SILENCE_LIMIT", "60");
  PeerProcess owner(registry.address(), "tcp");
  owner.run("put w 4 4 1:R 0 caller 1");
  owner.freeze();
  Volume volume(registry.address());
  // The limit is 10 s.
  volume.put(source_part("w", {4, 4}, {}, 2), {.version = 2, .timeout = Seconds(19)});
  EXPECT_TRUE(holds({"", Client(registry.address()).get("w")}, 2));
}

TEST_P(Returns, AVolumeDoesNotUndoALaterPut) {
  const Part top = source_part("unfinished", {2}, Slice{{0}, {1}}, 3);
  const Part bottom = source_part("unfinished", {2}, Slice{{1}, {1}}, 3);
  Volume volume = volume_behind_relay();
  volume.put_batch({source_part("numbered", {2}), source_part("replaced", {2}), top},
                   {.version = 5});
  volume.put_batch({source_part("replaced", {2}), source_part("present", {1})});
  cut_until_dropped();
  Volume other(address());
  const std::vector<std::string> keys = {"numbered", "replaced", "unfinished"};
  for (const std::string& key : keys) other.put(source_part(key, {2}, {}, 2));
  relay.cut(false);
  client.wait("present", Seconds(60));
  for (const std::string& key : keys) EXPECT_TRUE(holds({"", client.get(key)}, 2)) << key;
  EXPECT_EQ(client.info("numbered").version, 5);

  // A version that is completed later is newer all the same.
  volume.put(bottom, {.version = 5});
  volume.put(source_part("numbered", {2}, {}, 3), {.version = 6});
  volume.put(source_part("replaced", {2}, {}, 3));
  for (const std::string& key : keys) EXPECT_TRUE(holds({"", client.get(key)}, 3)) << key;
}

TEST_P(Returns, ARankJoinsItsRunWheneverItsConnectionIsReset) {
  Volume steady(address());
  Volume volume(address_at(relay.address()));
  relay.tell_server_of_losses();
  const auto row = [](std::int64_t rank) { return source_part("w", {2}, Slice{{rank}, {1}}); };
  for (int lost = 1; lost <= (on_etcd() ? 8 : 4); ++lost) {
    Share first = steady.share("model", {row(0)}, {.rank = 0, .world_size = 2});
    first.publish(1);
    relay.lose_answer(lost);
    Share second = volume.share("model", {row(1)}, {.rank = 1, .world_size = 2});
    second.publish(1);
    EXPECT_TRUE(client.exists("model/w")) << lost;
  }
}

}  // namespace
}  // namespace shardwire::test
