// What libfabric must do beyond the conformance suite, on the real library's tcp provider.
#include "libfabric/libfabric.hpp"

#include <iostream>
#include <numeric>

#include "core/concurrency/mailbox.hpp"
#include "libfabric/wire_generated.h"
#include "net/rpc/message.hpp"
#include "shardwire/endpoint.hpp"
#include "tests/engine/library_checks.hpp"

namespace shardwire::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::SizeIs;

class Libfabric : public ::testing::Test {
 public:
  static void SetUpTestSuite() { ::setenv("FI_PROVIDER", "tcp,ofi_rxm", 1); }

  TransportOptions options{.transports = {"libfabric"}};
};

TEST_F(Libfabric, LoadsOnlyWhenNamedAndLeavesTheHostAlone) {
  if (libfabric::has_efa({})) GTEST_SKIP() << "with EFA it is loaded unasked";
  // This style starts a fresh process.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto report = [&] {
    std::cerr << effect_of_loading("/libfabric.so", options, options);
    std::_Exit(0);
  };
  EXPECT_EXIT(report(), ::testing::ExitedWithCode(0), "left the host alone");
}

TEST_F(Libfabric, AMissingLibraryIsNamedWithTheRemedy) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto refused = [&] {
    ::setenv("SHARDWIRE_LIBFABRIC_LIBRARY", "/nonexistent/libfabric.so.1", 1);
    std::_Exit(fails_with(ErrorCode::Unsupported, {"'libfabric'", "/nonexistent", "libfabric1"},
                          [&] { const Endpoint endpoint({options}); })
                   ? 0
                   : 1);
  };
  EXPECT_EXIT(refused(), ::testing::ExitedWithCode(0), "");
}

TEST_F(Libfabric, ListensOnlyOnTheVolumesAddressAndOnlyForAReader) {
  const Registry registry;
  Volume volume(registry.address(), {options});
  Client client(registry.address(), {options});
  EXPECT_THAT(listening_hosts(), SizeIs(2));
  read_once(volume, client);
  EXPECT_THAT(listening_hosts(), AllOf(SizeIs(4), Each("127.0.0.1")));
  client.close();
  EXPECT_TRUE(eventually([] { return listening_hosts().size() == 2; }));
}

TEST_F(Libfabric, SleepsWhenIdle) {
  expect_sleep_when_idle(options, options);
}

TEST_F(Libfabric, AFrozenReaderIsShutOutBeforeTheMemoryGoes) {
  expect_a_frozen_reader_to_be_shut_out(options, options);
}

TEST_F(Libfabric, AnOwnerSurvivesReadersThatLeaveInTheMiddleOfARead) {
  expect_an_owner_to_survive_its_readers(options, options);
}

TEST_F(Libfabric, AnEndpointsWriteIsFetchedByItsTarget) {
  std::vector<char> target(6 * kMiB, 'o');
  std::vector<char> source(target.size());
  std::iota(source.begin(), source.end(), 0);
  Endpoint owner({options});
  Endpoint writer({options});
  const Region open = owner.register_memory(target.data(), std::ssize(target), {.writable = true});
  const Region local = writer.register_memory(source.data(), std::ssize(source));
  const RemoteRegion remote = writer.import_region(open.descriptor());
  const Report report = writer.prepare_write(local, remote, {{0, 0, std::ssize(source)}}).run();
  EXPECT_EQ(report.transport, "libfabric");
  EXPECT_TRUE(target == source);
}

TEST_F(Libfabric, AReadNeedsTheRegionsRandomKeyAndStaysWithinIt) {
  constexpr std::int64_t kBytes = 4 * kKiB;
  const Deadline deadline(Seconds(120));
  std::vector<std::byte> theirs(2 * kBytes, std::byte{1});
  std::vector<std::byte> ours(2 * kBytes, std::byte{2});
  const auto owner = libfabric::make_transport({}, true);
  const auto reader = libfabric::make_transport({}, true);
  owner->serve_on("127.0.0.1");
  const auto published =
      owner->register_memory({theirs.data(), kBytes}, transport::Access::Published);
  const auto local =
      reader->register_memory({ours.data(), 2 * kBytes}, transport::Access::Destination);
  const auto reads = [&](const Bytes& description, std::int64_t bytes) {
    transport::Accepted accepted;
    const auto channel = reader->connect(
        {"127.0.0.1:1", "the owner"},
        [&](const Bytes& offer) { return (accepted = owner->accept(offer)).answer; }, deadline);
    const auto remote = channel->import({{{2, bytes, description}}}, deadline).front();
    const auto ended = std::make_shared<Mailbox<transport::Outcome>>();
    channel->read({.segments = {{remote.get(), local.get(), {0, 0, bytes}}},
                   .done = [ended](auto outcome) { ended->push(std::move(outcome)); }});
    const bool works = !ended->pop(deadline, "reading").error;
    EXPECT_EQ(channel->healthy(), works);
    return works;
  };

  auto region = net::decode<libfabric::wire::RegionT>(published->describe());
  EXPECT_GT(region.keys.at(0)->key, UINT32_MAX);
  ++region.keys.at(0)->key;
  EXPECT_FALSE(reads(net::encode(region), kBytes));
  EXPECT_FALSE(reads(published->describe(), kBytes + 1));
  EXPECT_EQ(std::ranges::count(ours, std::byte{1}), 0);
  EXPECT_TRUE(reads(published->describe(), kBytes));
  EXPECT_EQ(std::ranges::count(ours, std::byte{1}), kBytes);
}

}  // namespace
}  // namespace shardwire::test
