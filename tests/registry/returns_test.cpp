// Processes that come back to a registry which has gone on without them.
#include "shardwire/shardwire.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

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
  volume.put(source_part("later", {1}));
  deleters_relay.cut(false);
  EXPECT_TRUE(eventually([&] { return !client.exists("deleted"); }));
  EXPECT_EQ(client.keys(), (std::vector<std::string>{"kept", "later"}));
  EXPECT_TRUE(eventually([&] { return volume.counters().at("publications") == 2; }));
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
