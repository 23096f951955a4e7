// The codecs that are written by hand, against today's schemas.
#include <array>
#include <filesystem>
#include <fstream>
#include <map>

#include <boost/json/parse.hpp>
#include <boost/json/serialize.hpp>
#include <flatbuffers/idl.h>
#include <gtest/gtest.h>

#include "endpoint/descriptor.hpp"
#include "endpoint/write_items.hpp"
#include "engine/records/manifest.hpp"
#include "engine/records/record_keys.hpp"
#include "net/rpc/message.hpp"
#include "registry/codec.hpp"
#include "tests/registry/decoding.hpp"
#include "tests/support/errors.hpp"
#include "transport/copy_list.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::test {
namespace {

namespace json = boost::json;

std::string source_file(const std::string& path) {
  std::ifstream file(std::filesystem::path(SHARDWIRE_SOURCE_DIR) / path);
  if (!file) fail_system("open " + path);
  return {std::istreambuf_iterator(file), {}};
}

/// Notes each field of `table`, and of the tables inside it, with whether any value has set it.
void note_fields(const flatbuffers::StructDef& table, const json::value& value,
                 std::map<std::string, bool>& fields) {
  if (value.is_array()) {
    for (const json::value& item : value.get_array()) note_fields(table, item, fields);
    return;
  }
  for (const flatbuffers::FieldDef* field : table.fields.vec) {
    const json::value* given = value.as_object().if_contains(field->name);
    bool& set =
        fields[table.defined_namespace->GetFullyQualifiedName(table.name) + '.' + field->name];
    if (given == nullptr || *given == json::array()) continue;
    set = true;
    if (const auto* inner = field->value.type.struct_def) note_fields(*inner, *given, fields);
  }
}

class Codecs : public ::testing::Test {
 public:
  void SetUp() override {
    std::array<const char*, 2> include_paths = {SHARDWIRE_SOURCE_DIR, nullptr};
    for (const char* file : {"endpoint/messages.fbs", "engine/records/records.fbs",
                             "net/rpc/wire.fbs", "verbs/handshake/wire.fbs"}) {
      ASSERT_TRUE(schemas.Parse(source_file(file).c_str(), include_paths.data()))
          << file << schemas.error_;
    }
    schemas.opts.strict_json = true;
  }

  Bytes bytes_of(const std::string& table, const json::value& value) {
    if (!schemas.SetRootType(table.c_str()) || !schemas.ParseJson(json::serialize(value).c_str())) {
      invalid("{}: {}", table, schemas.error_);
    }
    return net::finished_bytes(schemas.builder_);
  }

  /// As the table that `bytes_of` made last.
  [[nodiscard]] json::value value_in(const Bytes& bytes) const {
    std::string text;
    EXPECT_TRUE(flatbuffers::GenerateText(schemas, bytes.data(), &text));
    return json::parse(text);
  }

  flatbuffers::Parser schemas;
  /// Lists of values, by table.
  json::object values = json::parse(source_file("tests/net/data/codec_values.json")).as_object();
};

TEST_F(Codecs, LoseNoField) {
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
       [](const Bytes& bytes) {
         // A list that lies elsewhere is named by its digest.
         const engine::EncodedLists lists = engine::lists_in(bytes);
         if (lists.keys.digest.empty()) return encode(engine::decode_manifest(bytes));
         return encode(engine::decode_manifest(bytes, std::make_shared<engine::KeyList>(),
                                               std::make_shared<engine::FormList>()),
                       lists, engine::WithPlaces::No);
       }},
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
  std::map<std::string, bool> fields;
  for (const auto& [table, codec] : codecs) {
    for (const json::value& value : values.at(table).as_array()) {
      EXPECT_EQ(value_in(codec(bytes_of(table, value))), value);
      note_fields(*schemas.root_struct_def_, value, fields);
    }
  }
  for (const auto& [name, set] : fields)
    EXPECT_TRUE(set) << "set " << name << " in codec_values.json";
}

TEST_F(Codecs, ListsOfNumbersMeanWhatTheSchemasSay) {
  transport::CopyListWriter writer;
  writer.add({1}, {64, 0, 16, {{3, 256}, {4, 32}}});
  writer.add({2}, {8, 0, 100});
  writer.add({2, 4}, {2, 50, 100});
  EXPECT_EQ(writer.list().patterns, (std::vector<std::int64_t>{16, 2, 3, 256, 4, 32, 100, 0}));
  EXPECT_EQ(writer.list().items, (Bytes{2, 128, 1, 0, 2, 16, 1, 0, 3, 1}));

  const auto items = endpoint::items_of(
      {.sources = {1}, .destinations = {2}, .numbers = {64, 128, 16, 1, 4, 32, 48}});
  EXPECT_EQ(items.at(0).copy, (StridedCopy{64, 128, 16, {{4, 32, 48}}}));

  const std::string table = "shardwire.record.Manifest";
  const engine::Manifest manifest =
      engine::decode_manifest(bytes_of(table, values.at(table).at(0)));
  EXPECT_EQ(to_string(manifest.form(0).shard.selection), "flat[0:40]");
  EXPECT_EQ(to_string(manifest.form(1).shard.selection), "[0:2+4:6, 0:6]");
}

TEST_F(Codecs, RefuseKindsThatHaveNoName) {
  const std::string table = "shardwire.record.Manifest";
  for (const char* field : {"kind", "memory_format"}) {
    json::value manifest = values.at(table).at(0);
    manifest.at("entries").at(0).as_object()[field] = 9;
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"no valid kind"},
                           [&] { engine::decode_manifest(bytes_of(table, manifest)); }));
  }
  const std::string key = engine::record_keys::share("model") + 'x';
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"'model'", "damaged"},
                         [&] { engine::record_keys::kind_of(key); }));
  EXPECT_EQ(net::from_wire({.code = 200}).code(), ErrorCode::System);
}

}  // namespace
}  // namespace shardwire::test
