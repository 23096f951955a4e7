// The parts that need no device: entries, GIDs, pairs of ports and messages.
#include <arpa/inet.h>

#include <gtest/gtest.h>

#include "tests/support/errors.hpp"
#include "verbs/devices/port_choice.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::verbs {
namespace {

using test::fails_with;

Gid gid(const char* text) {
  Gid result{};
  EXPECT_EQ(::inet_pton(AF_INET6, text, result.data()), 1) << text;
  return result;
}

PortFacts active_port(std::vector<GidEntry> gids) {
  return {.device = {.max_sge_rd = 30, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16},
          .port = {.state = IBV_PORT_ACTIVE, .pkey_tbl_len = 1},
          .gids = std::move(gids)};
}

PortAddress roce_port(std::string name, const char* address) {
  return {.name = std::move(name), .gid = gid(address), .max_message = 4096};
}

TEST(PortRequests, ReadsEveryField) {
  EXPECT_EQ(parse_port_request("mlx5_0"), PortRequest{.device = "mlx5_0"});
  EXPECT_EQ(parse_port_request("a:sl=15"), (PortRequest{.device = "a", .service_level = 15}));
  EXPECT_EQ(parse_port_request("a:2:3:pkey=1:tc=106:sl=4"), (PortRequest{"a", 2, 3, 106, 4, 1}));
  EXPECT_EQ(parse_port_request("a:retries=0:timeout=31"),
            (PortRequest{.device = "a", .ack_timeout = 31, .retries = 0}));
}

TEST(PortRequests, RefusesMalformedEntries) {
  for (const char* entry : {"", ":1", "a:", "a:0", "a:x", "a:1x", "a:-1", "a:1:256", "a:1:2:3",
                            "a:sl=16", "a:tc=", "a:tc=1:2", "a:mtu=9"}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {entry, "NAME[:PORT"},
                           [&] { parse_port_request(entry); }));
  }
}

TEST(PortRequests, SaysWhatATimeoutAndRetriesMayBe) {
  for (const char* entry :
       {"a:timeout=0", "a:timeout=32", "a:timeout=4s", "a:timeout=0.5", "a:timeout="}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {entry, "2^N", "1 to 31"},
                           [&] { parse_port_request(entry); }));
  }
  for (const char* entry : {"a:retries=7", "a:retries=-1", "a:retries=256"}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {entry, "number of retries", "0 to 6"},
                           [&] { parse_port_request(entry); }));
  }
}

TEST(GidChoice, PrefersWhatRoutesFurthest) {
  PortFacts facts = active_port({{0, Fabric::RoceV1, gid("fe80::1")},
                                 {1, Fabric::RoceV2, gid("fe80::1")},
                                 {2, Fabric::RoceV2, gid("::")},
                                 {4, Fabric::RoceV1, gid("::ffff:10.0.0.1")},
                                 {6, Fabric::RoceV2, gid("::ffff:169.254.0.1")},
                                 {7, Fabric::RoceV2, gid("2001:db8::1")},
                                 {9, Fabric::RoceV2, gid("::ffff:10.0.0.1")},
                                 {11, Fabric::RoceV2, gid("::ffff:10.0.0.2")}});
  EXPECT_EQ(choose_gid(facts, {.gid_index = 4}).index, 4);
  for (const int best : {9, 11, 7, 6, 1, 4, 0}) {
    EXPECT_EQ(choose_gid(facts, {}).index, best);
    std::erase_if(facts.gids, [&](const GidEntry& entry) { return entry.index == best; });
  }
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"IP address"}, [&] { choose_gid(facts, {}); }));
}

TEST(GidChoice, InfiniBandUsesThePortsOwnGid) {
  const PortFacts facts = active_port(
      {{0, Fabric::InfiniBand, gid("fe80::2:c903:1")}, {1, Fabric::InfiniBand, gid("fec0::7")}});
  EXPECT_EQ(choose_gid(facts, {}).index, 0);
}

TEST(GidChoice, SaysWhyAPortCannotBeUsed) {
  PortFacts facts = active_port({{0, Fabric::InfiniBand, gid("fe80::1")}});
  const auto refused = [&](std::string_view reason) {
    return fails_with(ErrorCode::Unsupported, {reason},
                      [&] { choose_gid(facts, {.pkey_index = 1}); });
  };
  EXPECT_TRUE(refused("partition key"));
  facts.port.state = IBV_PORT_INIT;
  EXPECT_TRUE(refused("subnet manager"));
  facts.device.max_qp_rd_atom = 0;
  EXPECT_TRUE(refused("cannot do RDMA READs"));
  facts.transport = IBV_TRANSPORT_IWARP;
  EXPECT_TRUE(refused("iWARP"));
}

TEST(Pairing, MatchesByNameAndThenByAddress) {
  const std::vector local{roce_port("x", "::ffff:10.1.0.1"), roce_port("y", "::ffff:10.2.0.1"),
                          roce_port("z", "::ffff:10.3.0.1")};
  const std::vector remote{roce_port("p", "::ffff:10.2.0.2"), roce_port("z", "::ffff:10.9.0.2"),
                           roce_port("q", "::ffff:10.1.0.2"), roce_port("x", "2001:db8::1")};
  const std::vector<PortPair> ranked = rank_pairs(local, remote);
  EXPECT_EQ(ranked.size(), 9) << "IPv4 cannot reach IPv6";
  EXPECT_EQ(disjoint_pairs(ranked), (std::vector<PortPair>{{2, 1}, {0, 2}, {1, 0}}));
}

Answer sample_answer() {
  return {.owner = 77,
          .ports = {roce_port("mlx5_0:1", "::ffff:10.0.0.1")},
          .queues = {{.owner = QueueEnd{5, 6, 16}}, {.refusal = "no"}},
          .probe = {.owner = 77,
                    .devices = {{{0, 5, 100, 1}, {5, 3, 900, 2}}},
                    .distances = {Distance::Far}}};
}

TEST(VerbsWire, AnAnswerSurvivesAtAnyAlignment) {
  const Bytes encoded = encode(sample_answer());
  Bytes shifted(1);
  shifted.insert(shifted.end(), encoded.begin(), encoded.end());
  const Answer answer = decode_answer(ByteSpan(shifted).subspan(1));
  EXPECT_EQ(encode(answer), encoded);
  const Chunk rest = rest_of_chunk(answer.probe.devices.at(0), 6);
  EXPECT_EQ(rest.address, 901);
  EXPECT_EQ(rest.size, 2);
}

TEST(VerbsWire, DamagedMessagesAreRefusedOrHarmless) {
  const Bytes encoded = encode(sample_answer());
  std::size_t refused = 0;
  for (std::size_t i = 0; i < encoded.size(); ++i) {
    Bytes flipped = encoded;
    flipped[i] ^= 0xffU;
    for (const ByteSpan damaged : {ByteSpan(flipped), ByteSpan(encoded).first(i)}) {
      try {
        decode_answer(damaged);
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), ErrorCode::InvalidArgument);
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, encoded.size());
}

TEST(VerbsWire, RefusesValuesThatCannotBeTrue) {
  for (const Chunks& chunks :
       {Chunks{{.size = 0}}, Chunks{{.size = -1}}, Chunks{{.size = 9, .address = UINT64_MAX}},
        Chunks{{.size = INT64_MAX}, {.size = 1}}}) {
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {}, [&] {
      decode_region(encode(RegionKeys{.devices = {chunks}, .distances = {Distance::Far}}));
    }));
  }
  for (const auto& distances : {std::vector<Distance>(), std::vector{Distance{5}}}) {
    const RegionKeys keys{.devices = {{{.size = 1}}}, .distances = distances};
    EXPECT_TRUE(
        fails_with(ErrorCode::InvalidArgument, {"distance"}, [&] { decode_region(encode(keys)); }));
  }
  const QueueRequest request{.reader_port = roce_port("a", "::1"), .reader = {1, 2, 16}};
  Offer offer{.queues = std::vector(kMaxPairs + 1, request)};
  EXPECT_TRUE(
      fails_with(ErrorCode::InvalidArgument, {"too long"}, [&] { decode_offer(encode(offer)); }));
  offer.queues.resize(1);
  offer.queues[0].reader_port.max_message = 0;
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"carries nothing"},
                         [&] { decode_offer(encode(offer)); }));
  offer.queues[0].reader_port.fabric = Fabric{4};
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"unknown fabric"},
                         [&] { decode_offer(encode(offer)); }));
}

}  // namespace
}  // namespace shardwire::verbs
