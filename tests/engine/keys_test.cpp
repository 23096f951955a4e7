// put, get and the calls about keys.
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <future>

#include <fmt/core.h>

#include "core/concurrency/mailbox.hpp"
#include "core/tensor/dtype.hpp"
#include "core/tensor/tensor.hpp"
#include "engine/client/client_core.hpp"
#include "tests/engine/cluster.hpp"

namespace shardwire::test {
namespace {

using Keys = Cluster;
using BadInput = Cluster;
using Properties = Cluster;

TEST_F(Keys, GetsWholeSlicedFlatAndScalar) {
  volume.put(source_part("w", {6, 7, 8}));
  for (const AnySlice& slice :
       {AnySlice{}, AnySlice{Slice{{1, 2, 3}, {4, 0, 2}}}, AnySlice{Slice{{1, 2, 3}, {4, 5, 2}}},
        AnySlice{FlatSlice{5, 301}}, AnySlice{rank_slice("2x2:SS(1,2),S(1)", 3, {6, 7, 8})}}) {
    const TensorView tensor = client.get("w", slice);
    EXPECT_EQ(tensor.shape, local_shape(slice, {6, 7, 8}));
    EXPECT_TRUE(holds({"w", tensor, slice, Shape{6, 7, 8}}, 1));
  }
  volume.put(source_part("scalar", {}));
  volume.put(source_part("nothing", {0, 3}));
  EXPECT_TRUE(holds({"scalar", client.get("scalar")}, 1));
  EXPECT_EQ(client.get("nothing").shape, (Shape{0, 3}));
}

TEST_F(Keys, ACopyIsTakenAtOnceAndInPlaceIsNot) {
  Part part = source_part("copied", {4, 4});
  volume.put(part);
  const auto registered = volume.counters().at("regions_registered");
  Part own{"own", volume.empty({4, 4}, DType::Int32)};
  fill(own, 3);
  volume.put(own, {.copy = false});
  EXPECT_EQ(volume.counters().at("regions_registered"), registered);
  part.key = "live";
  volume.put(part, {.copy = false});
  fill(part, 2);
  EXPECT_TRUE(holds({"", client.get("copied")}, 1));
  EXPECT_TRUE(holds({"", client.get("live")}, 2));
  EXPECT_TRUE(holds({"", client.get("own")}, 3));
}

TEST_F(Keys, ReversedAndBroadcastSourcesAreReadAsTheyLook) {
  std::vector<std::int32_t> numbers = {0, 1, 2};
  const TensorView view{&numbers[2], DType::Int32, {2, 3}, {0, -1}};
  std::vector<std::int32_t> expected = {2, 1, 0, 2, 1, 0};
  for (const bool copy : {true, false}) {
    volume.put("w", view, {.copy = copy});
    EXPECT_EQ(bytes_of(client.get("w")), bytes_of(view_of(expected, DType::Int32, {2, 3})));
  }
  client.delete_key("w");
}

TEST_F(Keys, ListsWaitsAndDeletes) {
  auto waiter = std::async(std::launch::async, [&] { return client.wait("a/2", Seconds(60)); });
  volume.put_batch({source_part("a/1", {2}), source_part("b", {3})});
  second.put(source_part("a/2", {4, 2}, rows(0, 2, 2)));
  EXPECT_EQ(client.keys(), (std::vector<std::string>{"a/1", "b"}));
  EXPECT_EQ(client.list("a/").size(), 2);
  EXPECT_FALSE(client.exists("a/2"));
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"a/2", "rows 2-3"}, [&] { client.wait("a/2", {}); }));
  volume.put(source_part("a/2", {4, 2}, rows(2, 2, 2)));
  const KeyInfo info = waiter.get();
  EXPECT_EQ(info.shape, (Shape{4, 2}));
  EXPECT_EQ(info.shards.size(), 2);
  EXPECT_EQ(client.keys("a/"), (std::vector<std::string>{"a/1", "a/2"}));
  EXPECT_EQ(client.num_keys(), 3);

  EXPECT_TRUE(client.delete_key("a/2"));
  EXPECT_TRUE(client.list("a/2").empty());
  EXPECT_FALSE(client.delete_key("a/2"));
  EXPECT_EQ(second.counters().at("publications"), 0);
  volume.close();
  EXPECT_EQ(client.num_keys(), 0);
  EXPECT_TRUE(fails_with(kInvalid, {"closed"}, [&] { volume.put(source_part("c", {1})); }));
}

TEST_F(Keys, HoldsByteValues) {
  const std::vector<std::byte> value = {std::byte{0}, std::byte{255}, std::byte{7}};
  volume.put_bytes("config", value);
  volume.put_bytes("blank", {});
  volume.put(source_part("w", {2}));
  EXPECT_EQ(client.get_bytes("config"), value);
  EXPECT_TRUE(client.get_bytes("blank").empty());
  EXPECT_EQ(client.info("config").kind, ValueKind::Bytes);
  EXPECT_TRUE(fails_with(kInvalid, {"'w' is a tensor"}, [&] { client.get_bytes("w"); }));
}

TEST_F(Keys, AWholeTensorReplacesTheNewest) {
  volume.put(source_part("w", {4}, {}, 1), {.version = 7});
  second.put(source_part("w", {9}, {}, 2));
  EXPECT_TRUE(holds({"w", client.get("w"), {}, Shape{9}}, 2));
  volume.put(source_part("w", {5}, {}, 3));
  EXPECT_TRUE(holds({"w", client.get("w"), {}, Shape{5}}, 3));
  EXPECT_EQ(client.info("w").version, 7);
  EXPECT_TRUE(eventually([&] { return second.counters().at("publications") == 0; }));
  EXPECT_EQ(volume.counters().at("publications"), 1);
}

TEST_F(Keys, AVersionStaysUntilANewerOneIsComplete) {
  const auto half = [](int index, std::uint64_t seed) {
    return source_part("w", {4, 2}, rows(2 * index, 2, 2), seed);
  };
  volume.put(half(0, 1));
  second.put(half(1, 1));
  EXPECT_TRUE(fails_with(kInvalid, {"needs a version"}, [&] { volume.put(half(0, 2)); }));
  volume.put(half(0, 2), {.version = UINT64_MAX});
  volume.put(half(0, 2), {.version = UINT64_MAX});
  EXPECT_TRUE(fails_with(kInvalid, {"other contents"},
                         [&] { volume.put(half(0, 3), {.version = UINT64_MAX}); }));
  EXPECT_TRUE(holds({"w", client.get("w")}, 1));
  volume.put(half(1, 2), {.version = UINT64_MAX});
  EXPECT_TRUE(holds({"w", client.get("w")}, 2));
  EXPECT_EQ(client.info("w").version, UINT64_MAX);
  EXPECT_TRUE(fails_with(kInvalid, {"must rise"}, [&] { second.put(half(1, 1), {.version = 5}); }));
}

TEST_F(Keys, MemoryPutInPlaceAgainNoLongerServesItsOldVersion) {
  const Part top = source_part("w", {4, 2}, rows(0, 2, 2));
  volume.put(top, {.version = 1, .copy = false});
  second.put(source_part("w", {4, 2}, rows(2, 2, 2)), {.version = 1});
  fill(top, 2);
  volume.put(top, {.version = 2, .copy = false});
  EXPECT_TRUE(fails_with(ErrorCode::Incomplete, {"'w'"}, [&] { client.get("w"); }));
}

TEST_F(Keys, DeletingWaitsForReadersOfMemoryPutInPlace) {
  std::weak_ptr<void> memory;
  {
    const Part part = source_part("w", {64, 64});
    memory = part.tensor.owner;
    volume.put(part, {.copy = false});
  }
  const Part out = poisoned_part("w", {64, 64});
  std::future<bool> deleted;
  client.get(out, {.progress = [&](auto, auto) {
               deleted = std::async(std::launch::async, [&] { return client.delete_key("w"); });
               EXPECT_TRUE(eventually([&] { return !client.exists("w"); }));
               EXPECT_FALSE(memory.expired());
             }});
  EXPECT_TRUE(holds(out, 1));
  EXPECT_TRUE(deleted.get());
  EXPECT_TRUE(memory.expired());
}

TEST_F(Keys, AWithdrawalThatIsRepeatedWaitsForReadersToo) {
  const std::string key = "w";
  volume.put(source_part(key, {4, 2}), {.copy = false});
  engine::ClientCore asker(registry.address(), {});
  const Deadline deadline(Seconds(60));
  const engine::ManifestPtr put = asker.catalog.find({&key, 1}, deadline).puts.at(key).front();
  const auto replies = std::make_shared<Mailbox<net::Reply>>();
  const auto withdraw = [&] {
    asker.data_path.peer(put->owner)
        ->call(wire::Verb::Withdraw,
               net::encode(wire::WithdrawT{.publications = {put->publication()}}),
               [replies](net::Reply reply) { replies->push(std::move(reply)); });
  };
  bool asked = false;
  client.get(poisoned_part(key, {4, 2}), {.progress = [&](auto, auto) {
               if (std::exchange(asked, true)) return;
               withdraw();
               withdraw();
               EXPECT_FALSE(replies->try_pop(Deadline(Seconds(0.3))));
             }});
  EXPECT_TRUE(asked && replies->try_pop(deadline) && replies->try_pop(deadline));
}

TEST_F(Keys, CompletingAVersionWaitsForReadersOfEveryOwnersMemory) {
  const PutOptions first{.version = 1, .copy = false};
  const PutOptions next{.version = 2, .copy = false};
  volume.put(source_part("w", {4, 2}, rows(0, 2, 2)), first);
  second.put(source_part("w", {4, 2}, rows(2, 2, 2)), first);
  volume.put(source_part("w", {4, 2}, rows(0, 2, 2), 2), next);
  std::future<void> put;
  client.get(poisoned_part("w", {4, 2}, rows(0, 2, 2)), {.progress = [&](auto, auto) {
               put = std::async(std::launch::async, [&] {
                 second.put(source_part("w", {4, 2}, rows(2, 2, 2), 2), next);
               });
               EXPECT_EQ(put.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
             }});
  put.get();
  EXPECT_EQ(volume.counters().at("leases"), 0);
}

TEST_F(Keys, AReplacedValueDoesNotComeBack) {
  for (int round = 0; round < 20; ++round) {
    volume.put(source_part("w", {4}));
    Volume(registry.address()).put(source_part("w", {4}, {}, 2));
    EXPECT_EQ(volume.counters().at("publications"), 0);
  }
}

TEST_F(Keys, RepeatingAPutAsACopyLetsGoOfTheCallersMemory) {
  const Part part = source_part("w", {4});
  volume.put(part, {.version = 1, .copy = false});
  volume.put(part, {.version = 1});
  fill(part, 2);
  EXPECT_TRUE(holds({"w", client.get("w")}, 1));
}

TEST_F(Keys, AForkedChildCannotHarmItsParent) {
  volume.put(source_part("w", {4}));
  const pid_t child = ::fork();
  if (child == 0) {
    volume.close();
    client.close();
    registry.close();
    ::_exit(0);
  }
  int status = -1;
  ASSERT_EQ(::waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(holds({"w", client.get("w")}, 1));
}

TEST_F(Keys, ReplacedCopiesGiveTheirMemoryBack) {
  for (int round = 0; round < 20; ++round) {
    volume.put(source_part("w", {1024, 512}, {}, round));
    ASSERT_TRUE(holds({"w", client.get("w")}, round));
  }
  client.delete_key("w");
  EXPECT_TRUE(eventually([&] { return volume.counters().at("volume_memory_bytes") == 0; }));
}

TEST_F(Keys, ReplicasShareTheLoad) {
  std::vector<Part> parts;
  std::vector<Part> outs;
  for (int i = 0; i < 8; ++i) {
    parts.push_back(source_part(std::to_string(i), {16}));
    outs.push_back(poisoned_part(std::to_string(i), {16}));
  }
  volume.put_batch(parts, {.version = 1});
  second.put_batch(parts, {.version = 1});
  const Report report = client.get_batch(outs);
  ASSERT_EQ(report.sources.size(), 2);
  EXPECT_EQ(report.sources[0].useful_bytes, 4 * 64);
  EXPECT_EQ(report.sources[1].useful_bytes, 4 * 64);
}

TEST_F(Keys, OneViewTakesTwoKeysOnlyIfTheyAreEqual) {
  const Part embedding = source_part("embed", {300, 8});
  Part head = embedding;
  head.key = "head";
  volume.put_batch({embedding, head, source_part("other", {300, 8}, {}, 2)});
  second.put(source_part("twin", {300, 8}));
  Part out = poisoned_part("embed", {300, 8});
  const auto with = [&](const char* key) { return std::vector{out, Part{key, out.tensor}}; };
  EXPECT_TRUE(fails_with(kInvalid, {"'embed' and 'other'", "differ"},
                         [&] { client.get_batch(with("other")); }));
  EXPECT_TRUE(is_poisoned(out));
  EXPECT_EQ(client.get_batch(with("head")).useful_bytes, out.tensor.num_bytes());
  poison(out);
  client.get_batch(with("twin"));
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(Keys, AHandleKeepsItsClientAlive) {
  volume.put(source_part("w", {8}));
  auto handle = Client(registry.address()).get_async("w");
  std::promise<void> called;
  handle.on_done([&] { called.set_value(); });
  called.get_future().wait();
  EXPECT_TRUE(handle.done());
  EXPECT_TRUE(holds({"w", handle.wait()}, 1));
  EXPECT_TRUE(fails_with(ErrorCode::KeyNotFound, {"'x'"}, [&] { client.get_async("x").wait(); }));
}

TEST_F(Keys, ClosingAClientCancelsItsCalls) {
  const auto requests = client.counters().at("registry_requests");
  auto waiter = std::async(std::launch::async, [&] { client.wait("never", Seconds(3600)); });
  ASSERT_TRUE(eventually([&] { return client.counters().at("registry_requests") > requests; }));
  client.close();
  EXPECT_TRUE(fails_with(ErrorCode::Cancelled, {}, [&] { waiter.get(); }));
  EXPECT_TRUE(fails_with(kInvalid, {"client is closed"}, [&] { client.exists("w"); }));
}

TEST_F(Keys, AVolumeAnnouncesItselfToARestartedRegistry) {
  volume.put(source_part("w", {8}));
  const std::string address = registry.address();
  registry.close();
  EXPECT_TRUE(
      fails_with(ErrorCode::PeerLost, {address}, [&] { client.exists("w", Seconds(0.5)); }));
  const Registry restarted({.listen = address});
  client.wait("w", Seconds(60));
  EXPECT_TRUE(holds({"w", client.get("w")}, 1));
}

TEST_F(Keys, ANamedTransportIsUsedOrTheReadFails) {
  Volume tcp_only(registry.address(), {{.transports = {"tcp"}}});
  tcp_only.put(source_part("w", {8}));
  const Part out = poisoned_part("w", {8});
  Client local_only(registry.address(), {{.transports = {"local"}}});
  EXPECT_TRUE(
      fails_with(ErrorCode::Unsupported, {"does not serve local"}, [&] { local_only.get(out); }));

  std::atomic<int> fallbacks = 0;
  set_log_handler([&](LogLevel, std::string_view message) {
    if (message.starts_with("falling back from local")) ++fallbacks;
  });
  EXPECT_EQ(client.get(out).transport, "tcp");
  EXPECT_EQ(client.get(out).transport, "tcp");
  set_log_handler({});
  EXPECT_EQ(fallbacks, 1);
}

TEST_F(Properties, EveryCombinationSurvivesTheWire) {
  const Shape shape = {2, 3, 4, 5};
  const std::map<MemoryFormat, Shape> strides_by_format = {
      {MemoryFormat::Contiguous, {60, 20, 5, 1}},
      {MemoryFormat::ChannelsLast, {60, 1, 15, 3}},
      {MemoryFormat::Preserve, {1, 2, 6, 24}}};
  Client over_tcp(registry.address(), {{.transports = {"tcp"}}});
  int combinations = 0;
  for (const DType dtype : kAllDTypes) {
    TensorView source = allocate_tensor(shape, dtype);
    source.strides = strides_by_format.at(MemoryFormat::Preserve);
    auto* bytes = static_cast<std::uint8_t*>(source.data);
    for (std::int64_t i = 0; i < source.num_bytes(); ++i) bytes[i] = (i * 37) + (i / 256);
    for (const auto& [format, strides] : strides_by_format) {
      for (int flags = 0; flags < 8; ++flags, ++combinations) {
        source.properties = {format, (flags & 1) != 0, (flags & 2) != 0};
        volume.put("t", source, {.copy = (flags & 4) != 0});
        for (Client* reader : {&client, &over_tcp}) {
          SCOPED_TRACE(fmt::format("{} {} {}", to_string(dtype), static_cast<int>(format), flags));
          const TensorView read = reader->get("t");
          ASSERT_EQ(read.dtype, dtype);
          ASSERT_EQ(read.properties, source.properties);
          ASSERT_EQ(read.strides, strides);
          ASSERT_EQ(bytes_of(read), bytes_of(source));
        }
      }
    }
  }
  EXPECT_EQ(combinations, 48 * 3 * 8);
}

TEST_F(Properties, SparseLayoutsAreRefusedByName) {
  volume.put(source_part("w", {2, 2}));
  Part part = source_part("w", {2, 2});
  for (const auto& [layout, name] : {std::pair{TensorLayout::SparseCoo, "sparse_coo"},
                                     {TensorLayout::SparseCsr, "sparse_csr"},
                                     {TensorLayout::SparseCsc, "sparse_csc"},
                                     {TensorLayout::SparseBsr, "sparse_bsr"},
                                     {TensorLayout::SparseBsc, "sparse_bsc"}}) {
    part.tensor.properties.layout = layout;
    EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {name}, [&] { volume.put(part); }));
    EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {name}, [&] { client.get(part); }));
  }
}

TEST_F(BadInput, AReadFailsBeforeAByteMoves) {
  volume.put(source_part("good", {8, 4}));
  volume.put(source_part("w", {8, 4}));
  volume.put(source_part("gappy", {8, 4}, rows(0, 6, 4)));
  volume.put("bf16", allocate_tensor({8, 4}, DType::BFloat16));
  const Part good = poisoned_part("good", {8, 4});
  const Part out = poisoned_part("w", {8, 4});
  const auto refused = [&](ErrorCode code, std::initializer_list<std::string_view> words,
                           const std::function<void(Part&)>& spoil) {
    Part bad = out;
    spoil(bad);
    EXPECT_TRUE(fails_with(code, words, [&] { client.get_batch({good, bad}); }));
    EXPECT_TRUE(is_poisoned(good) && is_poisoned(out));
  };
  refused(ErrorCode::KeyNotFound, {"'ww'"}, [](Part& bad) { bad.key = "ww"; });
  refused(ErrorCode::Incomplete, {"'gappy'", "rows 6-7"}, [](Part& bad) { bad.key = "gappy"; });
  refused(kInvalid, {"'bf16'", "bfloat16", "is float16"}, [](Part& bad) {
    bad.key = "bf16";
    bad.tensor.dtype = DType::Float16;
  });
  refused(kInvalid, {"'w'"}, [](Part& bad) { bad.slice = Slice{{1, 0}, {8, 4}}; });
  refused(kInvalid, {"'w'"}, [](Part& bad) { bad.slice = Slice{{0}, {8}}; });
  refused(kInvalid, {"'w'"}, [](Part& bad) { bad.slice = Slice{{INT64_MAX, 0}, {INT64_MAX, 4}}; });
  refused(kInvalid, {"[4, 8]", "[8, 4]"}, [](Part& bad) { bad.tensor.shape = {4, 8}; });
  refused(kInvalid, {"overflows"}, [](Part& bad) { bad.tensor.shape = {INT64_MAX, 4}; });
  refused(kInvalid, {"overflows"}, [](Part& bad) { bad.tensor.strides = {INT64_MAX / 8, 1}; });
  refused(kInvalid, {"global shape"}, [](Part& bad) { bad.global_shape = {16, 4}; });
  refused(kInvalid, {"elements overlap"}, [](Part& bad) { bad.tensor.strides = {2, 1}; });
  refused(kInvalid, {"no data"}, [](Part& bad) { bad.tensor.data = nullptr; });
  refused(kInvalid, {"'good'", "'w'", "overlap"},
          [&](Part& bad) { bad.tensor.data = static_cast<std::int32_t*>(good.tensor.data) + 4; });
  refused(kInvalid, {"empty"}, [](Part& bad) { bad.key = ""; });
  EXPECT_TRUE(fails_with(kInvalid, {"timeout"}, [&] { client.get(out, {Seconds(-1)}); }));
}

TEST_F(BadInput, APutPublishesNothing) {
  second.put(source_part("halves", {8, 4}, rows(0, 4, 4)));
  const auto refused = [&](ErrorCode code, std::initializer_list<std::string_view> words,
                           const std::function<void(Part&)>& spoil) {
    Part bad = source_part("w", {8, 4}, rows(4, 4, 4));
    spoil(bad);
    EXPECT_TRUE(
        fails_with(code, words, [&] { volume.put_batch({source_part("good", {2}), bad}); }));
    EXPECT_EQ(client.list().size(), 1);
  };
  refused(kInvalid, {"'w'", "global shape"}, [](Part& bad) { bad.global_shape.reset(); });
  refused(kInvalid, {"[4, 4]", "[3, 4]"}, [](Part& bad) { bad.slice = rows(0, 3, 4); });
  refused(kInvalid, {"overflows"}, [](Part& bad) { bad.global_shape = {INT64_MAX, 4}; });
  refused(kInvalid, {"'good'"}, [](Part& bad) { bad = source_part("good", {2}); });
  refused(kInvalid, {"NUL"}, [](Part& bad) { bad.key = std::string("a\0b", 3); });
  refused(ErrorCode::LimitExceeded, {"1024"}, [](Part& bad) { bad.key.assign(1025, 'k'); });
  refused(kInvalid, {"channels-last"},
          [](Part& bad) { bad.tensor.properties.memory_format = MemoryFormat::ChannelsLast; });
  refused(kInvalid, {"float32", "int32"}, [](Part& bad) {
    bad.key = "halves";
    bad.tensor.dtype = DType::Float32;
  });
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"cannot allocate"},
                         [&] { volume.empty({1 << 30, 1 << 20}, DType::UInt8); }));
}

TEST_F(BadInput, AWrongAddressTokenOrOptionShowsAtOnce) {
  const auto connecting = [](const std::string& address, const TransportOptions& options = {}) {
    return [=] { Client(address, {options}).close(); };
  };
  const std::string live = registry.address();
  const std::string vacant = Registry().address();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"registry at", vacant}, connecting(vacant)));
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"right kind"}, connecting(volume.address())));
  EXPECT_TRUE(fails_with(kInvalid, {"HOST:PORT"}, connecting("localhost")));
  EXPECT_TRUE(fails_with(ErrorCode::AuthFailed, {"token"}, connecting(live, {.token = "other"})));
  EXPECT_TRUE(
      fails_with(kInvalid, {"'rdma'", "verbs"}, connecting(live, {.transports = {"rdma"}})));
  EXPECT_TRUE(fails_with(kInvalid, {"staging"}, connecting(live, {.staging_bytes = 5})));
}

}  // namespace
}  // namespace shardwire::test
