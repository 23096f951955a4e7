// What only EFA would show, on a double of its provider.
#include <cstdlib>
#include <optional>
#include <thread>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "core/limits.hpp"
#include "libfabric/libfabric.hpp"
#include "libfabric/wire_generated.h"
#include "net/rpc/message.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/libfabric/efa_double.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/sysfs.hpp"

namespace shardwire::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Key;
using ::testing::Pair;

Shape weight_shape() {
  return {4096, 1024};
}
constexpr std::int64_t kBytes = 16 * kMiB;

class Efa : public ::testing::Test {
 public:
  void SetUp() override { ::setenv("SHARDWIRE_LIBFABRIC_LIBRARY", EFA_DOUBLE, 1); }

  void TearDown() override {
    EXPECT_TRUE(eventually([] { return efa::census().registrations == 0; }));
    EXPECT_EQ(efa::census().endpoints, 0);
    EXPECT_THAT(efa::census().violations, IsEmpty());
  }

  /// NICs that are all equally near to everything.
  void install(const efa::Setup& setup) const {
    efa::install(setup);
    for (const std::string& nic : setup.nics) {
      sysfs.write("class/infiniband/" + nic + "/device/vendor", "0x1d0f\n");
    }
  }

  static TransportOptions on(std::vector<std::string> devices = {}) {
    return {.transports = {"libfabric"}, .devices = std::move(devices)};
  }

  [[nodiscard]] Volume volume_with(const std::string& key, const TransportOptions& options,
                                   Storage storage = Storage::Host) const {
    Volume volume(registry.address(), {options});
    volume.put(source_part(key, weight_shape(), {}, 1, storage), {.copy = false});
    return volume;
  }

  static Report read(Client& client, const std::string& key, Storage storage = Storage::Host) {
    const Part part = poisoned_part(key, weight_shape(), {}, storage);
    const Report report = client.get(part);
    EXPECT_TRUE(holds(part, 1));
    return report;
  }

  Sysfs sysfs;
  Registry registry;
};

TEST_F(Efa, IsUsedUnaskedOnlyWhereItReadsByItself) {
  const auto transport_when_unasked = [&](const std::vector<std::string>& devices) {
    const Volume volume = volume_with("w", {.devices = devices});
    Client client(registry.address(), {{.transports = {"libfabric", "tcp"}}});
    std::string transport = read(client, "w").transport;
    client.delete_key("w");
    return transport;
  };
  efa::install({.nics = {"a"}});
  EXPECT_EQ(transport_when_unasked({}), "tcp");
  EXPECT_TRUE(eventually([] { return efa::census().registrations == 0; }));
  install({.nics = {"a"}});
  EXPECT_EQ(transport_when_unasked({}), "libfabric");
  EXPECT_EQ(transport_when_unasked({"a"}), "libfabric");
  EXPECT_TRUE(eventually([] { return efa::census().registrations == 0; }));

  install({.nics = {"a"}, .emulates_reads = true});
  EXPECT_EQ(transport_when_unasked({}), "tcp");
  EXPECT_THAT(libfabric::describe_library({}).at(1), ::testing::HasSubstr("CPU emulates"));
  const Volume named = volume_with("w", on());
  Client client(registry.address(), {on()});
  EXPECT_EQ(read(client, "w").transport, "libfabric");
}

TEST_F(Efa, SpreadsAReadOverItsNicsInPiecesThatTheyTake) {
  install({.nics = {"a", "b", "c"}});
  const Volume volume = volume_with("w", on({"a", "b"}));
  Client client(registry.address(), {on({"c"})});
  const Report report = read(client, "w");
  EXPECT_GE(report.operations, kBytes / kMiB);
  EXPECT_EQ(report.nics, "c");
  EXPECT_THAT(report.peer_nics, ::testing::AnyOf("a+b", "b+a"));
  EXPECT_THAT(efa::census().bytes_read,
              ElementsAre(Pair("c<a", kBytes / 2), Pair("c<b", kBytes / 2)));
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"devices d", "a, b, c"},
                         [&] { const Client other(registry.address(), {on({"d"})}); }));
}

TEST_F(Efa, PeersShareAnEndpointAndLeaveNothingBehind) {
  install({.nics = {"a"}});
  const Volume first = volume_with("first", on());
  const Volume second = volume_with("second", on());
  Client staying(registry.address(), {on()});
  for (const char* key : {"first", "second"}) read(staying, key);
  const auto counts = [] { return std::pair(efa::census().endpoints, efa::census().addresses); };
  EXPECT_EQ(counts(), std::pair(3, 4));
  Client leaving(registry.address(), {on()});
  for (const char* key : {"first", "second"}) read(leaving, key);
  EXPECT_EQ(counts(), std::pair(4, 8));
  leaving.close();
  EXPECT_TRUE(eventually([&] { return counts() == std::pair(3, 4); }));
}

TEST_F(Efa, ABadNicCostsOnlyItselfAndWithNoneLeftTcpTakesOver) {
  install({.nics = {"a", "b"}});
  const TransportOptions options{.transports = {"libfabric", "tcp"}};
  const Volume volume = volume_with("w", options);
  Client client(registry.address(), {options});
  read(client, "w");
  efa::cut_off({"a"});
  EXPECT_EQ(read(client, "w").transport, "libfabric");
  efa::cut_off({"a", "b"});
  EXPECT_EQ(read(client, "w").transport, "tcp");
  Client insisting(registry.address(), {on()});
  EXPECT_TRUE(
      fails_with(ErrorCode::Unsupported, {"security group"}, [&] { read(insisting, "w"); }));
}

TEST_F(Efa, AnOwnerRefusesAReaderThatWouldMakeItEmulate) {
  install({.nics = {"a", "old", "soft"}, .emulating = {"soft"}, .first_generation = {"old"}});
  const Volume volume = volume_with("w", on({"a"}));
  const Volume old_volume = volume_with("old", on({"old"}));
  const Volume soft_volume = volume_with("soft", on({"soft"}));
  const auto refused = [&](const std::string& nic, const std::string& key, const std::string& why) {
    Client client(registry.address(), {on({nic})});
    return fails_with(ErrorCode::Unsupported, {why}, [&] { read(client, key); });
  };
  EXPECT_TRUE(refused("soft", "w", "emulates reads"));
  EXPECT_TRUE(refused("old", "w", "generations"));
  EXPECT_TRUE(refused("a", "old", "generations"));
  EXPECT_THAT(efa::census().bytes_read, IsEmpty());
  Client client(registry.address(), {on({"old"})});
  for (const char* key : {"old", "soft"}) read(client, key);
}

TEST_F(Efa, ANicThatRefusesMemoryOrEndpointsCostsOnlyItself) {
  for (const auto refuse : {efa::refuse_memory, efa::refuse_endpoints}) {
    for (const bool at_owner : {true, false}) {
      EXPECT_TRUE(eventually([] { return efa::census().registrations == 0; }));
      install({.nics = {"a", "b", "c", "d"}});
      Volume volume(registry.address(), {on({"a", "b"})});
      Client client(registry.address(), {on({"c", "d"})});
      refuse({at_owner ? "a" : "c"});
      volume.put(source_part("w", weight_shape(), {}, 1, Storage::Host), {.copy = false});
      const Report report = read(client, "w");
      EXPECT_EQ(at_owner ? report.peer_nics : report.nics, at_owner ? "b" : "d");
      client.delete_key("w");
    }
  }
}

TEST_F(Efa, ARailThatFailedOrMissedItsProbeComesBack) {
  install({.nics = {"a", "b", "c", "d"}});
  const Volume volume = volume_with("w", on({"a", "b", "c"}));
  Client client(registry.address(), {on({"d"})});
  efa::cut_off({"a"});
  efa::silence({"b"});
  EXPECT_EQ(read(client, "w").peer_nics, "c");
  efa::cut_off({});
  efa::silence({});
  EXPECT_TRUE(eventually([&] {
    read(client, "w");
    return efa::census().bytes_read.size() == 3;
  }));
}

TEST_F(Efa, UnansweredProbesWakeNobodyAndDoNotPileUp) {
  install({.nics = {"a", "b", "silent"}});
  const auto owner = libfabric::make_transport({"a"}, true);
  const auto silent = libfabric::make_transport({"silent"}, true);
  const auto reader = libfabric::make_transport({"b"}, true);
  std::vector<transport::Accepted> accepted;
  const auto connect = [&](transport::Transport& to, Seconds limit) {
    return reader->connect(
        {"127.0.0.1:1", "the owner"},
        [&](const Bytes& offer) { return accepted.emplace_back(to.accept(offer)).answer; },
        Deadline(limit));
  };
  const auto give_up = [&] {
    EXPECT_TRUE(fails_with(ErrorCode::Timeout, {}, [&] { connect(*silent, Seconds(0.001)); }));
  };
  const auto staying = connect(*owner, Seconds(60));
  efa::silence({"silent"});
  give_up();
  EXPECT_TRUE(eventually([] {
    const std::uint64_t before = efa::census().polls;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    return efa::census().polls == before;
  }));
  EXPECT_EQ(efa::census().reads_in_progress, 1);
  EXPECT_TRUE(staying->healthy());
  // The double's endpoints have a depth of 64.
  for (int more = 0; more < 8; ++more) give_up();
  EXPECT_TRUE(eventually([] { return efa::census().reads_in_progress == 0; }));
}

TEST_F(Efa, CancellingAStalledReadClosesTheEndpointAndTheOthersGoOn) {
  install({.nics = {"a"}, .longest_read = kGiB});
  const Volume first = volume_with("first", on());
  const Volume second = volume_with("second", on());
  Client client(registry.address(), {on()});
  const Slice four_reads{{0, 0}, {1024, 1024}};
  const Part dropped = poisoned_part("first", weight_shape(), four_reads);
  const Part kept = poisoned_part("second", weight_shape(), four_reads);
  efa::stall(true);
  auto cancelled = client.get_async(dropped);
  auto survivor = client.get_async(kept);
  EXPECT_TRUE(eventually([] { return efa::census().reads_in_progress == 8; }));
  cancelled.cancel();
  efa::stall(false);
  survivor.wait();
  EXPECT_TRUE(holds(kept, 1));
  EXPECT_TRUE(is_poisoned(dropped));
}

TEST_F(Efa, RefusesOffersThatMakeNoSense) {
  install({.nics = {"a"}});
  const auto owner = libfabric::make_transport({}, true);
  libfabric::wire::OfferT offer;
  const auto refused = [&](ErrorCode code, const std::string& text) {
    return fails_with(code, {text}, [&] { owner->accept(net::encode(offer)); });
  };
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, "damaged"));
  offer.readers.push_back(std::make_unique<libfabric::wire::AddressT>());
  offer.protocol = "tcp";
  EXPECT_TRUE(refused(ErrorCode::Unsupported, "FI_PROVIDER"));
  offer.protocol = "efa-direct";
  EXPECT_TRUE(refused(ErrorCode::PeerLost, "has ended"));
  offer.nics = {7};
  EXPECT_TRUE(refused(ErrorCode::InvalidArgument, "no NIC"));
  offer.first = true;
  offer.readers[0]->bytes.resize(1);
  EXPECT_TRUE(refused(ErrorCode::Unsupported, "different kinds"));
}

class EfaAndGpus : public Efa {
 public:
  void SetUp() override {
    if (!built_with_gpu() || gpu_is_promised()) GTEST_SKIP() << "it needs the CUDA double";
    Efa::SetUp();
    load_driver();
    cuda::control()->behave({});
    // Two NICs share a switch with the first GPU.
    const std::string upstream = "pci0000:d0/0000:d0:02.0/0000:d5:00.0/";
    for (const int node : {0, 1}) sysfs.add_node(node, node);
    sysfs.add_gpu(upstream + "0000:d6:00.0/" + EightGpuHost::bus_id(0), 1);
    sysfs.add_nic("near0", upstream + "0000:d6:01.0/0000:d7:00.0", 1);
    sysfs.add_nic("near1", upstream + "0000:d6:02.0/0000:d8:00.0", 1);
    sysfs.add_nic("far", "pci0000:10/0000:10:01.0/0000:11:00.0", 0);
    efa::install({.nics = {"far", "near0", "near1"}});
  }
};

TEST_F(EfaAndGpus, ReadByDmabufThroughTheNearestNics) {
  const Volume volume = volume_with("w", on(), Storage::Gpu);
  EXPECT_EQ(efa::census().dmabufs, 2);
  Client client(registry.address(), {on()});
  EXPECT_EQ(read(client, "w", Storage::Gpu).staging_bytes, 0);
  EXPECT_THAT(efa::census().bytes_read, ElementsAre(Key("near0<near0"), Key("near1<near1")));
  EXPECT_EQ(read(client, "w").staging_bytes, 0);
}

TEST_F(EfaAndGpus, AreStagedWhereTheNicCannotReachThem) {
  efa::install({.nics = {"near0"}, .reaches_gpus = false});
  const Volume volume = volume_with("w", on(), Storage::Gpu);
  Client client(registry.address(), {on()});
  EXPECT_GT(read(client, "w", Storage::Gpu).staging_bytes, 0);
  TransportOptions strict = on();
  strict.require_gpu_direct = true;
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"near0 has no GPUDirect"},
                         [&] { static_cast<void>(volume_with("x", strict, Storage::Gpu)); }));
}

}  // namespace
}  // namespace shardwire::test
