// What ucx must do beyond the conformance suite. SHARDWIRE_TEST_UCX is the UCX_TLS to run with.
#include "ucx/ucx.hpp"

#include <iostream>
#include <numeric>
#include <thread>

#include <gmock/gmock.h>

#include "core/concurrency/mailbox.hpp"
#include "shardwire/endpoint.hpp"
#include "tests/engine/library_checks.hpp"
#include "ucx/packed.hpp"
#include "ucx/settings.hpp"

namespace shardwire::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using transport::Access;

std::vector<std::string> guest_device(const char* name) {
  if (rdma_is_promised() && std::filesystem::exists("/sys/class/net/roce1")) return {name};
  return {};
}

class Ucx : public ::testing::Test {
 public:
  static void SetUpTestSuite() {
    ::setenv("UCX_TLS", ucx_under_test().empty() ? "shm" : ucx_under_test().c_str(), 1);
  }

  TransportOptions owner_options{.transports = {"ucx"}, .devices = guest_device("rxe0")};
  TransportOptions reader_options{.transports = {"ucx"}, .devices = guest_device("rxe1")};
};

TEST_F(Ucx, LoadsOnlyWhenNamedAndLeavesTheHostAlone) {
  // This style starts a fresh process.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto report = [&] {
    std::cerr << effect_of_loading("/libucs.", owner_options, reader_options);
    std::_Exit(0);
  };
  EXPECT_EXIT(report(), ::testing::ExitedWithCode(0), "left the host alone");
}

TEST_F(Ucx, AMissingLibraryIsNamedWithTheRemedy) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto refused = [&] {
    ::setenv("SHARDWIRE_UCX_LIBRARY", "/nonexistent/libucp.so.0", 1);
    std::_Exit(fails_with(ErrorCode::Unsupported, {"'ucx'", "/nonexistent", "libucx0"},
                          [&] { const Endpoint endpoint({owner_options}); })
                   ? 0
                   : 1);
  };
  EXPECT_EXIT(refused(), ::testing::ExitedWithCode(0), "");
}

TEST_F(Ucx, ListensOnlyOnTheVolumesInterfaceAndOnlyForAReader) {
  if (!std::filesystem::exists("/sys/class/net/chosen")) {
    GTEST_SKIP() << "it needs the network namespace that tests/ucx/launch makes";
  }
  const Registry registry({.listen = "192.0.2.1:0"});
  Volume volume(registry.address(), {owner_options});
  Client client(registry.address(), {reader_options});
  EXPECT_EQ(listening_hosts().size(), 2);
  read_once(volume, client);
  EXPECT_THAT(listening_hosts(), ::testing::AllOf(::testing::SizeIs(4), Each("192.0.2.1")));

  // One reader, and one destination, for volumes on two interfaces.
  Volume second(registry.address(), {.transport = owner_options, .listen = "127.0.0.1:0"});
  const Shape shape = {64, 64};
  volume.put(source_part("both", shape, rank_slice("2:S(0)", 0, shape)), {.copy = false});
  second.put(source_part("both", shape, rank_slice("2:S(0)", 1, shape)), {.copy = false});
  const Part part = poisoned_part("both", shape);
  client.get(part);
  EXPECT_TRUE(holds(part, 1));
  EXPECT_THAT(listening_hosts(), Each(::testing::AnyOf("192.0.2.1", "127.0.0.1")));

  client.close();
  EXPECT_TRUE(eventually([] { return listening_hosts().size() == 3; }));
}

TEST_F(Ucx, SleepsWhenIdle) {
  expect_sleep_when_idle(owner_options, reader_options);
}

TEST_F(Ucx, AFrozenReaderIsShutOutBeforeTheMemoryGoes) {
  expect_a_frozen_reader_to_be_shut_out(owner_options, reader_options);
}

TEST_F(Ucx, AnOwnerSurvivesReadersThatLeaveInTheMiddleOfARead) {
  expect_an_owner_to_survive_its_readers(owner_options, reader_options);
}

TEST_F(Ucx, EndpointsWriteAndRefuseWhatTheyMust) {
  constexpr std::int64_t kBytes = 6 * kMiB;
  Endpoint owner({owner_options});
  Endpoint writer({reader_options});
  std::vector<char> target(kBytes, 'o');
  std::vector<char> guarded(kKiB, 'g');
  std::vector<char> source(kBytes);
  std::iota(source.begin(), source.end(), 0);
  Region open = owner.register_memory(target.data(), kBytes, {.writable = true});
  const Region read_only = owner.register_memory(guarded.data(), kKiB);
  const Region local = writer.register_memory(source.data(), kBytes);
  const RemoteRegion remote = writer.import_region(open.descriptor());
  const RemoteRegion remote_read_only = writer.import_region(read_only.descriptor());

  Batch rows = writer.prepare_write(local, remote, {{1, 0, 2, {{1000, 2, 4}}}}, {Method::Direct});
  EXPECT_EQ(rows.run().operations, 1000);
  EXPECT_THAT(std::span(target).first(6), ElementsAre(1, 2, 'o', 'o', 3, 4));
  Batch whole = writer.prepare_write(local, remote, {{0, 0, kBytes}});
  const Report report = whole.run({.notify = "landed"});
  EXPECT_EQ(report.transport + ' ' + report.method, "ucx direct");
  EXPECT_EQ(owner.notifications(Seconds(60)).size(), 1);
  EXPECT_TRUE(target == source);

  const auto refused = [](const std::function<void()>& call) {
    return fails_with(ErrorCode::InvalidArgument, {}, call);
  };
  EXPECT_TRUE(refused([&] { writer.prepare_write(local, remote_read_only, {{0, 0, 8}}); }));
  EXPECT_TRUE(refused([&] { writer.prepare_write(local, remote, {{0, kBytes - 4, 8}}); }));
  EXPECT_TRUE(refused([&] { writer.prepare_read(local, remote_read_only, {{kKiB, 0, 1}}); }));
  std::string damaged = open.descriptor();
  damaged[damaged.size() / 2] ^= 1;
  EXPECT_TRUE(refused([&] { static_cast<void>(writer.import_region(damaged)); }));

  open.close();
  std::ranges::fill(target, 'c');
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {}, [&] { whole.run(); }));
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {},
                         [&] { writer.prepare_read(local, remote, {{0, 0, 8}}).run(); }));
  EXPECT_EQ(std::ranges::count(target, 'c'), kBytes);
  writer.prepare_read(local, remote_read_only, {{0, 0, kKiB}}).run();
  EXPECT_EQ(std::ranges::count(std::span(source).first(kKiB), 'g'), kKiB);
}

/// Two transports, joined by hand.
class UcxChannel : public Ucx {
 public:
  static constexpr std::int64_t kBytes = 4 * kMiB;

  void SetUp() override {
    owner->serve_on("127.0.0.1");
    const auto handshake = [&](const Bytes& offer) {
      accepted = owner->accept(offer);
      return accepted.answer;
    };
    channel = peer->connect({"127.0.0.1:1", "the owner"}, handshake, deadline);
    local = peer->register_memory({ours.data(), kBytes}, Access::Destination);
  }

  void publish(Access access) {
    published = owner->register_memory({theirs.data(), kBytes}, access);
    remote = channel->import({{{2, kBytes, published->describe()}}}, deadline).front();
  }

  transport::JobId start_write() {
    return channel->read({.segments = {{remote.get(), local.get(), {0, 0, kBytes}}},
                          .write = true,
                          .done = [box = outcomes](auto ended) { box->push(std::move(ended)); }});
  }

  Deadline deadline{Seconds(120)};
  std::vector<std::byte> theirs = std::vector(kBytes, std::byte{1});
  std::vector<std::byte> ours = std::vector(kBytes, std::byte{2});
  std::shared_ptr<Mailbox<transport::Outcome>> outcomes =
      std::make_shared<Mailbox<transport::Outcome>>();
  std::unique_ptr<transport::Transport> owner = ucx::make_transport(owner_options.devices);
  std::unique_ptr<transport::Transport> peer = ucx::make_transport(reader_options.devices);
  std::unique_ptr<transport::Registration> published;
  std::unique_ptr<transport::Registration> local;
  transport::Accepted accepted;
  std::shared_ptr<transport::Channel> channel;
  std::shared_ptr<transport::RemoteMemory> remote;
};

TEST_F(UcxChannel, RefusesAReadOnlyRegionAndADamagedKey) {
  publish(Access::Both);
  EXPECT_FALSE(remote->model().writable);
  start_write();
  const std::optional<Error> error = outcomes->pop(deadline, "writing").error;
  EXPECT_TRUE(error && error->code() == ErrorCode::InvalidArgument);
  EXPECT_EQ(std::ranges::count(theirs, std::byte{1}), kBytes);

  auto region = net::decode<ucx::wire::RegionT>(published->describe());
  region.key->bytes.front() ^= 1U;
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"damaged"},
                         [&] { channel->import({{{2, kBytes, net::encode(region)}}}, deadline); }));
  EXPECT_TRUE(channel->healthy());
}

TEST_F(UcxChannel, AWriteIsDoneOnceLandedAndNoneLandsAfterTheOwnersEndIsDropped) {
  publish(Access::Writable);
  start_write();
  EXPECT_FALSE(outcomes->pop(deadline, "writing").error);
  EXPECT_TRUE(theirs == ours);

  const auto hung_up = std::make_shared<std::atomic<bool>>();
  channel->when_broken([hung_up] { *hung_up = true; });
  for (int job = 0; job < 4; ++job) start_write();
  accepted = {};
  std::ranges::fill(theirs, std::byte{3});
  const transport::JobId last = start_write();
  std::this_thread::sleep_for(Seconds(0.1));
  channel->cancel(last);
  int failures = 0;
  for (int job = 0; job < 5; ++job) failures += outcomes->pop(deadline, "writing").error ? 1 : 0;
  EXPECT_GT(failures, 0);
  EXPECT_TRUE(*hung_up);
  EXPECT_FALSE(channel->healthy());
  EXPECT_EQ(std::ranges::count(theirs, std::byte{3}), kBytes);
}

TEST(UcxSettings, LeaveOutWhatCannotBeRevoked) {
  EXPECT_EQ(ucx::revocable_transports("all"), "^cma,knem,xpmem,cuda_ipc,rocm_ipc");
  EXPECT_EQ(ucx::revocable_transports("^tcp"), "^tcp,cma,knem,xpmem,cuda_ipc,rocm_ipc");
  EXPECT_EQ(ucx::revocable_transports("rc,sm,cuda,cma"), "rc,posix,sysv,cuda_copy");
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"UCX_TLS=cma"},
                         [] { ucx::revocable_transports("cma"); }));
}

TEST(UcxSettings, ChooseRdmaPortsAndNoOtherInterface) {
  const std::vector<std::string> ports = {"a:1", "a:2", "ab:1"};
  EXPECT_EQ(ucx::choose_ports(ports, {}, ""), ports);
  EXPECT_THAT(ucx::choose_ports(ports, {}, "eth1,a:2"), ElementsAre("a:2"));
  EXPECT_THAT(ucx::choose_ports(ports, {}, "^a:2"), ElementsAre("a:1", "ab:1"));
  EXPECT_THAT(ucx::choose_ports(ports, {"a:tc=3"}, "ab:1"), ElementsAre("a:1", "a:2"));
  EXPECT_THAT(ucx::choose_ports(ports, {"a:2:3"}, ""), ElementsAre("a:2"));
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"'a:3'", "ab:1"},
                         [&] { ucx::choose_ports(ports, {"a:3"}, ""); }));
}

}  // namespace
}  // namespace shardwire::test
