// Messages in which many offsets point at one thing.
#include "net/rpc/message.hpp"

#include <gmock/gmock.h>

#include "engine/records/manifest.hpp"
#include "engine/records_generated.h"
#include "registry/codec.hpp"
#include "tests/registry/decoding.hpp"
#include "tests/support/errors.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/wire_generated.h"

namespace shardwire::net {
namespace {

using flatbuffers::FlatBufferBuilder;

constexpr std::size_t kMany = 2000;

/// A list of `kMany` tables, each of them made by `make`.
template <class Make>
auto many(FlatBufferBuilder& builder, Make make) {
  std::vector<decltype(make())> tables(kMany);
  std::ranges::generate(tables, make);
  return builder.CreateVector(tables);
}

template <class Root>
Bytes with_root(FlatBufferBuilder& builder, Root root) {
  builder.Finish(root);
  return finished_bytes(builder);
}

template <class Decode>
::testing::AssertionResult is_refused(Decode decode, const Bytes& message) {
  return test::fails_with(ErrorCode::InvalidArgument, {"times its size"}, [&] { decode(message); });
}

TEST(SharedOffsets, ToOneTextOrListAreRefusedWhenUnpacked) {
  FlatBufferBuilder texts;
  const auto failure = wire::CreateFailure(texts, 1, texts.CreateString(std::string(64'000, 'x')));
  const auto refused = many(texts, [&] { return wire::CreateDescription(texts, 1, {}, failure); });
  EXPECT_TRUE(is_refused(decode<wire::DescriptionsT>,
                         with_root(texts, wire::CreateDescriptions(texts, refused))));

  FlatBufferBuilder lists;
  const auto selection = lists.CreateVector(Shape(8000));
  const auto parts =
      many(lists, [&] { return wire::CreateDigestPart(lists, ManifestId{1}, 1, selection); });
  EXPECT_TRUE(is_refused(decode<wire::DigestRequestT>,
                         with_root(lists, wire::CreateDigestRequest(lists, LeaseId{1}, parts))));
}

TEST(SharedOffsets, ToOneTextOrListAreRefusedWhenReadInPlace) {
  for (const std::size_t key_size : {0, 64'000}) {
    FlatBufferBuilder builder;
    const auto key = builder.CreateString(std::string(key_size, 'k'));
    const auto value = builder.CreateVector(Bytes(64'000 - key_size));
    const auto writes = many(builder, [&] { return wire::CreateRecord(builder, key, value); });
    EXPECT_TRUE(is_refused(registry::decode_transaction,
                           with_root(builder, wire::CreateTransaction(builder, {}, {}, writes))));
  }
}

TEST(SharedOffsets, ToOneTableAreRefused) {
  FlatBufferBuilder builder;
  const auto record = wire::CreateRecord(builder);
  const auto range = wire::CreateRangeResult(builder, many(builder, [&] { return record; }));
  const auto ranges = many(builder, [&] { return range; });
  const Bytes result =
      with_root(builder, wire::CreateTransactionResult(builder, true, 1, 1, ranges));
  EXPECT_TRUE(test::fails_with(ErrorCode::InvalidArgument, {"damaged"},
                               [&] { registry::decode_result(result); }));

  namespace schema = verbs::schema;
  FlatBufferBuilder keys;
  const auto chunk = schema::CreateChunk(keys, 1, 1, 1);
  const auto device = schema::CreateDeviceChunks(keys, many(keys, [&] { return chunk; }));
  const Bytes region =
      with_root(keys, schema::CreateRegion(keys, 1, keys.CreateVector(std::vector(400, device))));
  EXPECT_TRUE(test::fails_with(ErrorCode::InvalidArgument, {"malformed"},
                               [&] { verbs::decode_region(region); }));
}

TEST(SharedOffsets, AreRefusedAmongTheFormsOfAManifest) {
  constexpr std::int64_t kRuns = 4000;
  FlatBufferBuilder builder;
  Shape runs = {kRuns};
  for (std::int64_t i = 0; i < kRuns; ++i) runs.insert(runs.end(), {2 * i, (2 * i) + 1});
  const auto selection = builder.CreateVector(runs);
  const auto strides = builder.CreateVector(Shape{8});
  const auto shape = builder.CreateVector(Shape{2 * kRuns});
  const auto forms = many(builder, [&] {
    record::FormBuilder form(builder);
    form.add_dtype(static_cast<std::uint8_t>(DType::Float32));
    form.add_global_shape(shape);
    form.add_selection(selection);
    form.add_strides(strides);
    return form.Finish();
  });
  EXPECT_TRUE(
      is_refused([](const Bytes& bytes) { return engine::decode_manifest(bytes); },
                 with_root(builder, record::CreateManifest(builder, ManifestId{1}, VolumeId{1}, {},
                                                           1, {}, {}, forms))));
}

TEST(SharedOffsets, AreNotSuspectedInTheDensestMessage) {
  wire::DescriptionsT sent;
  sent.regions.resize(200'000);
  std::ranges::generate(sent.regions, [] { return std::make_unique<wire::DescriptionT>(); });
  EXPECT_EQ(decode<wire::DescriptionsT>(encode(sent)).regions.size(), 200'000);
}

}  // namespace
}  // namespace shardwire::net
