#include <algorithm>
#include <cstring>
#include <future>
#include <random>

#include "core/concurrency/mailbox.hpp"
#include "core/random.hpp"
#include "datapath/transfer/transfer.hpp"
#include "net/rpc/message.hpp"
#include "shardwire/slice.hpp"
#include "tests/datapath/process_reads.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"

namespace shardwire::datapath {
namespace {

using test::fails_with;

class Endpoints : public ::testing::Test {
 public:
  static constexpr std::int64_t kSize = 100'000;

  void SetUp() override {
    owner.listen({"127.0.0.1"});
    fill_random(source);
  }

  static std::shared_ptr<Region> register_bytes(DataPath& data_path, Bytes& bytes, Access access) {
    return data_path.register_memory(reinterpret_cast<std::byte*>(bytes.data()), kSize, access);
  }

  void read(const StridedCopy& copy, RegionId from) {
    PeerBatch batch(reader, owner.address(), {{from, destination, copy}}, Method::Direct);
    transfer(reader, std::array{&batch}, deadline);
  }

  Bytes source = Bytes(kSize);
  Bytes target = Bytes(kSize);
  DataPath owner{{.transports = {"local", "tcp"}, .token = "secret"}};
  DataPath reader{{.transports = {"local"}, .token = "secret"}};
  std::shared_ptr<Region> published = register_bytes(owner, source, Access::Published);
  std::shared_ptr<Region> destination = register_bytes(reader, target, Access::Destination);
  Deadline deadline{Seconds(60)};
};

TEST_F(Endpoints, ARequestOutsideARegionIsRefusedAndTheOwnerKeepsServing) {
  const auto peer = reader.peer(owner.address());
  const auto request = [&](wire::Verb verb, RegionId region, const Shape& numbers) {
    return [=, this] {
      wire::CopyListT list{.patterns = {numbers.begin() + 1, numbers.end()}};
      transport::PlaceCoder().append(list.items, {region, numbers.front()});
      append_varint(list.items, 0);
      peer->call(verb, net::encode(list), deadline);
    };
  };
  for (const wire::Verb verb : {wire::Verb::ReadCopies, wire::Verb::Pack}) {
    for (const Shape& numbers : std::vector<Shape>{{kSize, 1, 0},
                                                   {kSize - 1, 2, 0},
                                                   {-1, 1, 0},
                                                   {0, -1, 0},
                                                   {INT64_MAX, 2, 0},
                                                   {2, INT64_MAX, 0},
                                                   {0, 1, 1, 2, kSize},
                                                   {0, 1, 1, 2, -1},
                                                   {0, 1, 1, -2, 1},
                                                   {0, 1, 1, 3, INT64_MAX},
                                                   {0, 4, 1, INT64_MAX, 0},
                                                   {0, 1, INT64_MAX}}) {
      EXPECT_TRUE(
          fails_with(ErrorCode::InvalidArgument, {}, request(verb, published->id(), numbers)))
          << ::testing::PrintToString(numbers);
    }
    EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {},
                           request(verb, published->id(), {0, 1, 1, 1L << 40, 0})));
    EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {}, request(verb, 2, {0, 1, 0})));
  }
  read({.run_length = kSize}, published->id());
  EXPECT_TRUE(target == source);
}

TEST_F(Endpoints, AReadOutlivesAConnectionThatDiedUnnoticed) {
  Mailbox<std::weak_ptr<net::Connection>> accepted;
  DataPath server{{.transports = {"tcp"}, .token = "secret"}};
  server.listen({"127.0.0.1"}, [&](const auto& connection) {
    accepted.push(connection);
    return std::shared_ptr<net::Session>();
  });
  DataPath client{{.transports = {"tcp"}, .token = "secret"}};
  const auto from = register_bytes(server, source, Access::Published);
  const auto into = register_bytes(client, target, Access::Destination);
  const auto peer = client.peer(server.address());
  peer->call(wire::Verb::Describe, net::encode(wire::RegionListT{.transport = "tcp"}), deadline);

  // With all its threads held, the client cannot notice that the connection has ended.
  std::promise<void> resume;
  const auto resumed = resume.get_future().share();
  const auto held = std::make_shared<std::atomic<unsigned>>(0);
  net::Reactor& reactor = *client.network().reactor;
  const unsigned threads = reactor.threads();
  for (unsigned i = 0; i < threads; ++i) {
    reactor.post([held, resumed] {
      ++*held;
      resumed.wait();
    });
  }
  EXPECT_TRUE(test::eventually([&] { return *held == threads; }));
  accepted.pop(deadline, "waiting for the connection").lock()->close();

  PeerBatch batch(client, server.address(), {{from->id(), into, {.run_length = kSize}}},
                  Method::Direct);
  auto reading =
      std::async(std::launch::async, [&] { transfer(client, std::array{&batch}, deadline); });
  EXPECT_TRUE(test::eventually([&] { return client.transports()->control_messages > 1; }));
  resume.set_value();
  reading.get();
  EXPECT_TRUE(peer->lost());
  EXPECT_TRUE(target == source);
}

TEST_F(Endpoints, AReaderChecksBothEndsBeforeItReads) {
  for (const StridedCopy& copy :
       {StridedCopy{1, 0, kSize}, StridedCopy{0, 1, kSize}, StridedCopy{INT64_MAX, 0, 2}}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {}, [&] { read(copy, published->id()); }));
  }
  const auto unpublished = register_bytes(owner, source, Access::Destination);
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {"no longer published"},
                         [&] { read({.run_length = 1}, unpublished->id()); }));
  EXPECT_TRUE(target == Bytes(kSize));
}

TEST_F(Endpoints, AnotherHostsLoopbackAddressIsNamedAsTheCause) {
  const PeerAddress remote{.id = VolumeId{7}, .address = owner.address().address, .host = 7};
  owner.close();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"another host's loopback"},
                         [&] { reader.peer(remote)->call(wire::Verb::Describe, {}, deadline); }));
}

TEST_F(Endpoints, ShortProcessReadsAreResumed) {
  test::process_reads().longest = 37;
  read({3, 5, 50, {{100, 900, 70}}}, published->id());
  test::process_reads().longest = SIZE_MAX;
  Bytes expected(kSize);
  for (std::size_t row = 0; row < 100; ++row) {
    std::memcpy(&expected[5 + (row * 70)], &source[3 + (row * 900)], 50);
  }
  EXPECT_TRUE(target == expected);
}

TEST_F(Endpoints, TheArenaNeverHandsOutAByteTwiceAndTakesAllBack) {
  std::mt19937 random(1);
  std::map<std::byte*, std::pair<std::int64_t, Block>> live;
  for (int round = 0; round < 3000; ++round) {
    const std::int64_t size = 1 + (random() % (round % 50 == 0 ? 3 * kMiB : 5000));
    Block block = owner.volume_memory().allocate(size);
    ASSERT_LE(block.offset + size, block.region->size());
    const auto after = live.lower_bound(block.data());
    ASSERT_TRUE(after == live.end() || block.data() + size <= after->first);
    ASSERT_TRUE(after == live.begin() ||
                std::prev(after)->first + std::prev(after)->second.first <= block.data());
    ASSERT_EQ(owner.volume_memory().find(block.data(), size)->id(), block.region->id());
    live[block.data()] = {size, block};
    if (live.size() > 200) live.erase(std::next(live.begin(), random() % 200));
  }
  live.clear();
  EXPECT_LE(owner.volume_memory().reserved_bytes(), kMiB);
}

TEST(CostModel, LongRunsGoDirectAndShortOnesDoNot) {
  const auto method = [](const StridedCopy& copy, const transport::LinkModel& link) {
    return choose_routes(std::array{RepeatedCopy{copy}}, link, Method::Auto).front().method;
  };
  const StridedCopy long_runs{0, 0, 64 * kKiB, {{512, 256 * kKiB, 64 * kKiB}}};
  const StridedCopy short_runs{0, 0, 384, {{1024, 1536, 384}}};
  const StridedCopy small_gaps{0, 0, 1532, {{1024, 1536, 1532}}};
  const StridedCopy transposed{0, 0, 2, {{1024, 2048, 2}, {1024, 2, 2048}}};
  for (const auto& link : {transport::kVerbsLink, transport::kProcessLink, transport::kTcpLink}) {
    EXPECT_EQ(method(long_runs, link), Method::Direct);
    EXPECT_EQ(method(short_runs, link), Method::Pack);
  }
  EXPECT_EQ(method(short_runs, transport::kMappedLink), Method::Direct);
  EXPECT_EQ(method(small_gaps, transport::kVerbsLink), Method::Span);
  EXPECT_EQ(method(transposed, transport::kVerbsLink), Method::Span);

  const Traffic direct =
      estimate_traffic(std::array{RepeatedCopy{short_runs}}, transport::kVerbsLink, Method::Direct);
  const Traffic span =
      estimate_traffic(std::array{RepeatedCopy{short_runs}}, transport::kVerbsLink, Method::Span);
  EXPECT_EQ(direct.operations, 1024);
  EXPECT_EQ(direct.wire_bytes, 1024 * 384);
  EXPECT_EQ(span.wire_bytes, (1023 * 1536) + 384);
}

TEST(CostModel, ManySmallCopiesArePackedWhereAFewAreNot) {
  const auto method = [](const RepeatedCopy& copies, SmallCopies small = SmallCopies::Packed) {
    return choose_routes({&copies, 1}, transport::kVerbsLink, Method::Auto, small).front().method;
  };
  const StridedCopy row{.run_length = 2 * kKiB};
  const StridedCopy eighth_of_rows{0, 0, 192, {{8, 1536, 192}}};
  EXPECT_EQ(method({row, 4}), Method::Direct);
  EXPECT_EQ(method({row, 64}), Method::Pack);
  EXPECT_EQ(method({row, 64}, SmallCopies::OneSided), Method::Direct);
  EXPECT_EQ(method({eighth_of_rows, 64}), Method::Pack);
  EXPECT_EQ(method({{.run_length = 48 * kKiB}, 18432}), Method::Direct);
}

}  // namespace
}  // namespace shardwire::datapath
