#include <sys/socket.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <flatbuffers/idl.h>
#include <gtest/gtest.h>

#include "endpoint/descriptor.hpp"
#include "endpoint/write_items.hpp"
#include "engine/records/manifest.hpp"
#include "engine/records/record_keys.hpp"
#include "net/auth/authenticator.hpp"
#include "net/rpc/frame.hpp"
#include "net/rpc/message.hpp"
#include "registry/codec.hpp"
#include "registry/etcd/keyspace.hpp"
#include "registry/ledger.hpp"
#include "transport/copy_list.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::test {
namespace {

namespace fs = std::filesystem;
namespace json = boost::json;

std::string text_of(const fs::path& path) {
  std::ifstream file(fs::path(SHARDWIRE_SOURCE_DIR) / path, std::ios::binary);
  if (!file) fail_system("open " + path.string());
  return {std::istreambuf_iterator(file), {}};
}

Bytes to_bytes(std::string_view text) {
  return {text.begin(), text.end()};
}

std::string raw_sample(const std::string& name) {
  return text_of("tests/wire/samples/raw/" + name + ".bin");
}

struct Sample {
  explicit Sample(const std::string& stem)
      : name(stem),
        table("shardwire." + stem.substr(0, stem.find('-'))),
        values(
            json::serialize(json::parse(text_of("tests/wire/samples/tables/" + stem + ".json")))),
        bytes(to_bytes(text_of("tests/wire/samples/tables/" + stem + ".bin"))) {}

  std::string name;
  std::string table;
  std::string values;  ///< As JSON with no white space.
  Bytes bytes;
};

std::string name_of(const flatbuffers::StructDef& table) {
  return table.defined_namespace->GetFullyQualifiedName(table.name);
}

/// Notes the fields that `value` sets, in `table` and in the tables inside it.
void note_fields(const flatbuffers::StructDef& table, const json::value& value,
                 std::set<const flatbuffers::FieldDef*>& fields) {
  if (value.is_array()) {
    for (const json::value& item : value.get_array()) note_fields(table, item, fields);
    return;
  }
  for (const auto& member : value.as_object()) {
    const flatbuffers::FieldDef* field = table.fields.Lookup(member.key());
    ASSERT_NE(field, nullptr) << name_of(table) << " has lost " << member.key();
    if (member.value() == json::array()) continue;
    fields.insert(field);
    if (const auto* inner = field->value.type.struct_def)
      note_fields(*inner, member.value(), fields);
  }
}

/// Today's schemas, wherever in the library they lie, and all samples of tables.
class Samples : public ::testing::Test {
 public:
  void SetUp() override {
    const fs::path root = SHARDWIRE_SOURCE_DIR;
    for (const auto& folder : fs::directory_iterator(root)) {
      if (!fs::exists(folder.path() / "CMakeLists.txt")) continue;
      for (const auto& file : fs::recursive_directory_iterator(folder)) {
        if (file.path().extension() != ".fbs") continue;
        ASSERT_TRUE(schemas.Parse(text_of(file).c_str())) << file << schemas.error_;
      }
    }
    for (const auto& file : fs::directory_iterator(root / "tests/wire/samples/tables")) {
      if (file.path().extension() == ".json") samples.emplace_back(file.path().stem());
    }
    ASSERT_FALSE(samples.empty());
    schemas.opts.strict_json = true;
  }

  /// In the schema's order, so that two flags which change places show too.
  std::string values_in(const std::string& table, const Bytes& bytes) {
    std::string text;
    if (!schemas.SetRootType(table.c_str())) return "there is no " + table;
    if (!flatbuffers::GenerateText(schemas, bytes.data(), &text)) return "unprintable";
    return json::serialize(json::parse(text));
  }

  flatbuffers::Parser schemas;
  std::vector<Sample> samples;
};

TEST_F(Samples, DecodeToTheirValues) {
  for (const Sample& sample : samples) {
    EXPECT_EQ(values_in(sample.table, sample.bytes), sample.values) << sample.name;
  }
}

/// A field that has changed its width may still decode a small value.
TEST_F(Samples, EncodeToTheirBytes) {
  for (const Sample& sample : samples) {
    ASSERT_TRUE(schemas.SetRootType(sample.table.c_str())) << sample.name;
    ASSERT_TRUE(schemas.ParseJson(sample.values.c_str())) << sample.name << schemas.error_;
    EXPECT_EQ(net::finished_bytes(schemas.builder_), sample.bytes) << sample.name;
  }
}

TEST_F(Samples, SetEveryFieldOfEveryTable) {
  std::set<const flatbuffers::FieldDef*> sampled;
  for (const Sample& sample : samples) {
    const flatbuffers::StructDef* table = schemas.LookupStruct(sample.table);
    ASSERT_NE(table, nullptr) << sample.name;
    note_fields(*table, json::parse(sample.values), sampled);
  }
  for (const flatbuffers::StructDef* table : schemas.structs_.vec) {
    for (const flatbuffers::FieldDef* field : table->fields.vec) {
      const std::string name = name_of(*table) + '.' + field->name;
      EXPECT_TRUE(sampled.contains(field)) << name << " has no sample; see tests/wire/README.md";
      EXPECT_EQ(std::stod(field->value.constant), 0) << name << " must be 0 where it is absent";
    }
  }
}

TEST_F(Samples, SurviveTheCodecsThatAreWrittenByHand) {
  using Codec = Bytes (*)(const Bytes&);
  const std::map<std::string, Codec> codecs = {
      {"shardwire.wire.Transaction",
       [](const Bytes& bytes) {
         return registry::encode(registry::decode_transaction(bytes),
                                 net::decode<wire::TransactionT>(bytes).presence.get());
       }},
      {"shardwire.wire.TransactionResult",
       [](const Bytes& bytes) {
         return registry::encode(registry::decode_result(bytes),
                                 net::verified<wire::TransactionResult>(bytes).resumed());
       }},
      {"shardwire.record.Manifest",
       [](const Bytes& bytes) { return encode(engine::decode_manifest(bytes)); }},
      {"shardwire.verbs.schema.Offer",
       [](const Bytes& bytes) { return encode(verbs::decode_offer(bytes)); }},
      {"shardwire.verbs.schema.Answer",
       [](const Bytes& bytes) { return encode(verbs::decode_answer(bytes)); }},
      {"shardwire.verbs.schema.Region",
       [](const Bytes& bytes) { return encode(verbs::decode_region(bytes)); }},
      {"shardwire.endpoint.messages.Descriptor", [](const Bytes& bytes) {
         const std::string again =
             encode_descriptor(endpoint::parse_descriptor(endpoint::wrap_descriptor(bytes)));
         return Bytes(again.begin() + 4, again.end() - 8);
       }}};
  std::set<std::string> tried;
  for (const Sample& sample : samples) {
    if (!codecs.contains(sample.table)) continue;
    tried.insert(sample.table);
    EXPECT_EQ(values_in(sample.table, codecs.at(sample.table)(sample.bytes)), sample.values);
  }
  EXPECT_EQ(tried.size(), codecs.size());
}

TEST(Wire, ListsOfNumbersKeepTheirMeaning) {
  wire::CopyListT list;
  transport::append_copy(list, 1, {64, 0, 16, {{3, 256}, {4, 32}}});
  transport::append_copy(list, 2, {8, 0, 100});
  EXPECT_EQ(list.numbers, net::decode<wire::CopyListT>(Sample("wire.CopyList").bytes).numbers);

  const auto parcels = endpoint::items_of(
      net::decode<endpoint::messages::AssistedWriteT>(Sample("endpoint.messages.Deliver").bytes));
  EXPECT_EQ(parcels.at(0).copy, (StridedCopy{64, 128, 16, {{4, 32, 48}}}));

  const engine::Manifest manifest = engine::decode_manifest(Sample("record.Manifest").bytes);
  EXPECT_EQ(to_string(manifest.entries.at(0).selection()), "flat[0:40]");
  EXPECT_EQ(to_string(manifest.entries.at(1).selection()), "[0:2+4:6, 0:6]");
}

/// Whether the enumerators have the numbers from `first` up, in this order.
template <class... Enum>
bool count_from(int first, Enum... enumerators) {
  return ((static_cast<int>(enumerators) == first++) && ...);
}

TEST(Wire, EnumeratorsKeepTheirNumbers) {
  {
    using enum wire::Verb;
    EXPECT_TRUE(count_from(0, Reply, Failure, Transact, OpenChannel, Describe, RegionGone, Pack,
                           ReleaseSlot, MapRegions, ReadCopies, LeaseKeys, LeaseShare, Release,
                           Withdraw, MapChunks, AssistedWrite, CancelWrite, Digest, Confirm,
                           Fingerprint, BeginRead, Ping));
    EXPECT_EQ(MAX, Ping) << "list the new verb above";
  }
  using enum ErrorCode;
  EXPECT_TRUE(count_from(1, InvalidArgument, KeyNotFound, Incomplete, Timeout, PeerLost,
                         VersionRevoked, AuthFailed, Unsupported, LimitExceeded, Cancelled, System,
                         VerifyFailed));
  using enum DType;
  EXPECT_TRUE(count_from(0, Bool, UInt8, Int8, UInt16, Int16, UInt32, Int32, UInt64, Int64, Float16,
                         BFloat16, Float32, Float64, Complex32, Complex64, Complex128, Float8E4M3,
                         Float8E5M2));
  using registry::Keeper, verbs::Distance, verbs::Fabric;
  EXPECT_TRUE(count_from(0, Method::Auto, Method::Direct, Method::Span, Method::Pack));
  EXPECT_TRUE(count_from(0, ValueKind::Tensor, ValueKind::Bytes));
  EXPECT_TRUE(
      count_from(0, MemoryFormat::Contiguous, MemoryFormat::ChannelsLast, MemoryFormat::Preserve));
  EXPECT_TRUE(count_from(0, Keeper::Writer, Keeper::Nobody, Keeper::WriterAndReaders));
  EXPECT_TRUE(count_from(1, Fabric::InfiniBand, Fabric::RoceV1, Fabric::RoceV2));
  EXPECT_TRUE(count_from(0, Distance::SameSwitch, Distance::SameNode, Distance::Far));
}

TEST(Wire, RecordsKeepTheirKeys) {
  namespace record_keys = engine::record_keys;
  const auto shown = [](std::string key) {
    std::ranges::replace(key, '\0', '|');
    return key;
  };
  EXPECT_EQ(shown(record_keys::put("w", 26)), "k/w|000000000000001a");
  EXPECT_EQ(shown(record_keys::completed("m")), "s/m|c");
  EXPECT_EQ(shown(record_keys::manifest("m", 1, 2)), "s/m|r/0000000000000001/m/0000000000000002");
  EXPECT_EQ(shown(record_keys::state("m", 1, 2)), "s/m|r/0000000000000001/s/0000000000000002");
  EXPECT_EQ(shown(record_keys::claim("m", 2, 3)), "r/m|c/0000000000000002/0000000000000003");
  EXPECT_EQ(shown(record_keys::run_size("m", 1)), "r/m|n/0000000000000001");
  EXPECT_EQ(shown(record_keys::pulled("m", 1, 4)), "p/m|0000000000000001/0000000000000004");
  EXPECT_EQ(shown(record_keys::relay("m", 4)), "f/m|s/0000000000000004");
  EXPECT_EQ(shown(record_keys::relay_manifest("m", 5)), "f/m|m/0000000000000005");
  EXPECT_EQ(shown(record_keys::reader("m", 4)), "w/m|0000000000000004");
  EXPECT_EQ(shown(record_keys::volume(6)), "v/0000000000000006");
  EXPECT_EQ(registry::kTombstones, "~/");
  EXPECT_EQ(registry::kTombstonesRestored, "~restored");
  EXPECT_EQ(registry::kTombstonesPruned, "~.pruned");
  EXPECT_EQ(registry::kHolders, "~.holder/");
  EXPECT_EQ(registry::kPresentHolders, "~.present/");
}

TEST(Wire, TheOpeningExchangeIsUnchanged) {
  net::Authenticator acceptor(net::Role::Acceptor, "sample-token");
  const std::string theirs = raw_sample("greeting");
  const Bytes greeting = acceptor.greeting();
  const std::string mine(greeting.begin(), greeting.end());
  EXPECT_EQ(mine.substr(0, 8), theirs.substr(0, 4) + std::string({2, 0, 2, 0}))
      << "the magic, and version 2 alone";
  const auto proof = [&](char role) {
    return net::sign("sample-token", to_bytes(role + theirs + mine));
  };
  ASSERT_EQ(acceptor.expected(), theirs.size());
  EXPECT_EQ(acceptor.receive(to_bytes(theirs)), Bytes{});
  EXPECT_EQ(acceptor.receive(proof(0)), proof(1));
  EXPECT_FALSE(acceptor.refusal());
}

TEST(Wire, APeerWithNoDescriptorsIsUnderstood) {
  const Bytes greeting = to_bytes(raw_sample("greeting_out_of_files"));
  EXPECT_EQ(net::Authenticator::greeting_out_of_files(), greeting);
  net::Authenticator dialer(net::Role::Dialer, "sample-token");
  EXPECT_EQ(dialer.receive(greeting), Bytes{});
  EXPECT_TRUE(dialer.refusal() && dialer.peer_is_out_of_files());
}

TEST(Wire, AFrameIsUnchanged) {
  struct Digits final : net::Payload {
    [[nodiscard]] std::int64_t size() const override { return 5; }
    ssize_t pump(int socket) override { return ::write(socket, "12345", 5); }
  };
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
  const FileDescriptor sender(ends[0]);
  const FileDescriptor receiver(ends[1]);
  net::SendQueue queue;
  queue.push_frame(static_cast<std::uint16_t>(wire::Verb::ReadCopies), 0x0102030405060708,
                   {.body = Sample("wire.CopyList").bytes, .payload = std::make_shared<Digits>()});
  ASSERT_EQ(queue.flush(sender.get()), 0);
  std::string sent(1024, '\0');
  sent.resize(::read(receiver.get(), sent.data(), sent.size()));
  EXPECT_EQ(sent, raw_sample("frame"));
}

TEST(Wire, ADescriptorsChecksumIsUnchanged) {
  EXPECT_EQ(endpoint::wrap_descriptor(Sample("endpoint.messages.Descriptor").bytes),
            raw_sample("descriptor"));
  EXPECT_EQ(endpoint::parse_descriptor(raw_sample("descriptor")).owner.address,
            "[2001:db8::1]:7002");
}

TEST(Wire, AValueInEtcdKeepsItsSeal) {
  const registry::etcd::Keyspace keyspace("/job/", "sample-token", std::chrono::seconds(10));
  EXPECT_EQ(keyspace.record_key("a"), "/job/records/a");
  EXPECT_EQ(keyspace.unseal({"/job/records/a", raw_sample("etcd_value")}),
            Sample("stored.Record").bytes);
}

}  // namespace
}  // namespace shardwire::test
