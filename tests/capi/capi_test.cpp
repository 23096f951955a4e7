// What the C example does not show: failures, structs of other releases, and GPU memory.

#include <poll.h>

#include <array>
#include <atomic>
#include <functional>
#include <future>
#include <string>
#include <thread>

#include <gtest/gtest.h>

#include "core/hold.hpp"
#include "tests/capi/fixture.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

class KeysFromC : public FromC {
 public:
  shardwire_part to_c(const Part& part) const {
    const auto* box = std::get_if<Slice>(&part.slice);
    return {.struct_size = sizeof(shardwire_part),
            .key = part.key.c_str(),
            .data = part.tensor.data,
            .dtype = "int32",
            .dims = 2,
            .shape = part.tensor.shape.data(),
            .offsets = box != nullptr ? box->offsets.data() : nullptr,
            .global_shape = shape.data()};
  }

  void reshard(Storage storage) {
    const Part top = source_part("w", shape, Slice{{0, 0}, {3, 8}}, 1, storage);
    const Part bottom = source_part("w", shape, Slice{{3, 0}, {3, 8}}, 1, storage);
    const Part out = poisoned_part("w", shape, Slice{{1, 2}, {4, 5}}, storage);
    const std::array parts = {to_c(top), to_c(bottom), to_c(out)};
    const std::uint64_t version = 7;
    const shardwire_call_options options{.struct_size = sizeof options, .version = &version};
    shardwire_report report{.struct_size = sizeof report};
    ASSERT_TRUE(ok(shardwire_put(volume, parts.data(), 1, &options)));
    EXPECT_TRUE(ends_with(SHARDWIRE_INCOMPLETE, shardwire_get(client, &parts[2], 1, {}, {}), "w"));
    EXPECT_FALSE(shardwire_error_partial());
    ASSERT_TRUE(ok(shardwire_put(volume, parts.data(), 2, &options)));
    ASSERT_TRUE(ok(shardwire_get(client, &parts[2], 1, nullptr, &report)));
    EXPECT_TRUE(holds(out, 1));
    EXPECT_STREQ(report.transport, "tcp");
    EXPECT_EQ(report.useful_bytes, 80);
    EXPECT_EQ(report.version, 7);
    EXPECT_GT(report.plan_seconds, 0);
    EXPECT_GT(report.transfer_seconds, 0);
  }

  const Shape shape = {6, 8};
};

TEST_F(KeysFromC, BoxesAndBytesArePutLookedUpReadAndDeleted) {
  reshard(Storage::Host);
  shardwire_key_info info{.struct_size = sizeof info};
  ASSERT_TRUE(ok(shardwire_wait(client, "w", 7, nullptr, &info)));
  EXPECT_STREQ(info.dtype, "int32");
  EXPECT_EQ(Shape(info.shape, info.shape + info.dims), shape);
  const shardwire_call_options brief{.struct_size = sizeof brief, .timeout = 0.01};
  EXPECT_TRUE(ends_with(SHARDWIRE_TIMEOUT, shardwire_wait(client, "w", 8, &brief, nullptr)));

  shardwire_bytes* value = nullptr;
  bool existed = false;
  ASSERT_TRUE(ok(shardwire_put_bytes(volume, "b", "a\0b", 3, nullptr)));
  ASSERT_TRUE(ok(shardwire_get_bytes(client, "b", nullptr, &value)));
  EXPECT_EQ(take_bytes(value), std::string("a\0b", 3));
  EXPECT_TRUE(ok(shardwire_delete_key(client, "b", nullptr, &existed)) && existed);
  EXPECT_TRUE(ends_with(SHARDWIRE_KEY_NOT_FOUND, shardwire_info(client, "b", {}, &info), "'b'"));
  std::thread([] { EXPECT_STREQ(shardwire_error_message(), ""); }).join();
}

TEST_F(KeysFromC, KeysAreListed) {
  for (const char* key : {"a/2", "b", "a/1"}) {
    ASSERT_TRUE(ok(shardwire_put_bytes(volume, key, "v", 1, nullptr)));
  }
  shardwire_bytes* keys = nullptr;
  ASSERT_TRUE(ok(shardwire_keys(client, "a/", nullptr, &keys)));
  EXPECT_EQ(take_bytes(keys), std::string("a/1\0a/2\0", 8));
  bool exists = false;
  EXPECT_TRUE(ok(shardwire_exists(client, "b", nullptr, &exists)) && exists);
  EXPECT_TRUE(ok(shardwire_exists(client, "c", nullptr, &exists)) && !exists);
  EXPECT_TRUE(std::string(shardwire_volume_address(volume)).starts_with("127.0.0.1:"));
}

TEST_F(KeysFromC, VerifyingNoticesAChangeAfterThePut) {
  const Part source = source_part("w", shape);
  const Part out = poisoned_part("w", shape);
  const std::array parts = {to_c(source), to_c(out)};
  const shardwire_call_options options{
      .struct_size = sizeof options, .in_place = true, .digest = true, .verify = true};
  ASSERT_TRUE(ok(shardwire_put(volume, parts.data(), 1, &options)));
  ++*static_cast<std::int32_t*>(source.tensor.data);
  EXPECT_TRUE(
      ends_with(SHARDWIRE_VERIFY_FAILED, shardwire_get(client, &parts[1], 1, &options, {})));
  EXPECT_TRUE(ok(shardwire_get(client, &parts[1], 1, {}, {})));
  shardwire_volume_close(volume);  // It serves `source` in place.
}

TEST_F(KeysFromC, TimesInTheOptionsReachTheEngine) {
  const char* address = shardwire_registry_address(registry);
  const shardwire_options options{
      .struct_size = sizeof options, .patience = -1, .failover_after = -1};
  shardwire_volume* no_volume = nullptr;
  shardwire_client* no_client = nullptr;
  constexpr auto kRefused = SHARDWIRE_INVALID_ARGUMENT;
  EXPECT_TRUE(
      ends_with(kRefused, shardwire_volume_create(address, &options, &no_volume), "patience"));
  EXPECT_TRUE(ends_with(kRefused, shardwire_client_create(address, &options, &no_client),
                        "failover_after"));
}

TEST_F(KeysFromC, ClosingEndsAnotherThreadsWait) {
  std::thread waiter([&] { EXPECT_NE(shardwire_wait(client, "never", 0, {}, {}), SHARDWIRE_OK); });
  shardwire_client_close(client);
  waiter.join();
  shardwire_volume_close(volume);
  EXPECT_NE(shardwire_put_bytes(volume, "b", "b", 1, nullptr), SHARDWIRE_OK);
}

TEST_F(KeysFromC, TensorsMayLieOnAGpu) {
  if (!built_with_gpu()) GTEST_SKIP() << "this build has no GPU support";
  reshard(Storage::Gpu);
}

TEST_F(KeysFromC, AMissingFieldIsNamed) {
  const Part part = source_part("w", shape);
  const auto put_without = [&](auto field) {
    shardwire_part given = to_c(part);
    given.*field = {};
    return shardwire_put(volume, &given, 1, nullptr);
  };
  constexpr auto kRefused = SHARDWIRE_INVALID_ARGUMENT;
  EXPECT_TRUE(ends_with(kRefused, put_without(&shardwire_part::struct_size), "struct_size"));
  EXPECT_TRUE(ends_with(kRefused, put_without(&shardwire_part::key), "key"));
  EXPECT_TRUE(ends_with(kRefused, put_without(&shardwire_part::dtype), "dtype"));
  EXPECT_TRUE(ends_with(kRefused, put_without(&shardwire_part::shape), "shape"));
  EXPECT_TRUE(ends_with(kRefused, put_without(&shardwire_part::data)));
  EXPECT_TRUE(ends_with(kRefused, shardwire_put(nullptr, nullptr, 0, nullptr), "volume"));
  EXPECT_TRUE(ends_with(kRefused, shardwire_get(client, nullptr, 1, {}, {}), "parts"));
}

TEST_F(KeysFromC, StructsOfEarlierAndLaterReleasesWork) {
  struct Later {
    shardwire_part part;
    std::uint64_t new_field = 0;
  };
  const Part first = source_part("first", shape);
  const Part second = source_part("second", shape);
  std::array later = {Later{to_c(first)}, Later{to_c(second)}};
  for (Later& entry : later) entry.part.struct_size = sizeof entry;
  const shardwire_call_options earlier{.struct_size = sizeof(size_t), .timeout = -1};
  ASSERT_TRUE(ok(shardwire_put(volume, &later[0].part, 2, &earlier)));

  shardwire_key_info info{.struct_size = offsetof(shardwire_key_info, shape), .shape = {-1}};
  ASSERT_TRUE(ok(shardwire_info(client, "second", nullptr, &info)));
  EXPECT_EQ(info.dims, 2);
  EXPECT_EQ(info.shape[0], -1);
  later[1].new_field = 1;
  EXPECT_TRUE(ends_with(SHARDWIRE_UNSUPPORTED, shardwire_put(volume, &later[0].part, 2, nullptr)));
  later[1].part.struct_size += 8;
  EXPECT_TRUE(ends_with(SHARDWIRE_INVALID_ARGUMENT, shardwire_put(volume, &later[0].part, 2, {}),
                        "differ"));
  const shardwire_call_options flagged{.struct_size = sizeof flagged, .reserved = {1}};
  EXPECT_TRUE(ends_with(SHARDWIRE_UNSUPPORTED, shardwire_info(client, "first", &flagged, &info)));
}

TEST_F(KeysFromC, MeshAndFlatSlicesReshard) {
  for (const std::int64_t rank : {0, 1}) {
    const Described source(source_part("w", shape, rank_slice("2:S(1)", rank, shape)));
    ASSERT_TRUE(ok(shardwire_put(volume, &source.c, 1, nullptr)));
  }
  for (const AnySlice& slice : {AnySlice{FlatSlice{5, 31}}, AnySlice{Slice{{1, 1}, {2, 6}}},
                                AnySlice{rank_slice("2x2:SS(0,2),S(0)", 1, shape)}, AnySlice{}}) {
    const Described out(poisoned_part("w", shape, slice));
    ASSERT_TRUE(ok(shardwire_get(client, &out.c, 1, nullptr, nullptr)));
    EXPECT_TRUE(holds(out.part, 1));
    Shape local(2);
    std::size_t dims = 0;
    ASSERT_TRUE(ok(shardwire_local_shape(&out.slice, shape.data(), local.data(), &dims)));
    local.resize(dims);
    EXPECT_EQ(local, out.part.tensor.shape);
  }
}

TEST_F(KeysFromC, AMalformedSliceIsNamed) {
  const auto put_after = [&](const auto& change) {
    Described source(source_part("w", shape, rank_slice("2:S(1)", 0, shape)));
    change(source);
    return shardwire_put(volume, &source.c, 1, nullptr);
  };
  const std::vector<std::pair<std::string, std::function<void(Described&)>>> cases = {
      {"`kind` is 0", [](Described& it) { it.slice.kind = 0; }},
      {"struct_size", [](Described& it) { it.slice.struct_size = 0; }},
      {"`dims`", [](Described& it) { it.slice.dims = 0; }},
      {"not 65", [](Described& it) { it.slice.mesh_dims = 65; }},
      {"coordinate", [](Described& it) { it.slice.coordinate = nullptr; }},
      {"placements[i]", [](Described& it) { it.placements[0] = nullptr; }},
      {"Partial", [](Described& it) { it.placements[0] = "P"; }},
      {"both", [](Described& it) { it.c.offsets = it.c.shape; }},
      {"channels_last", [](Described& it) { it.c.memory_format = "tiled"; }},
      {"no slice", [](Described& it) { it.c.is_bytes = true; }}};
  for (const auto& [word, change] : cases) EXPECT_TRUE(refused(put_after(change), word));
  EXPECT_TRUE(ends_with(SHARDWIRE_UNSUPPORTED, put_after([](Described& it) {
                          it.slice = {.struct_size = sizeof it.slice, .kind = 9};
                        })));
}

TEST_F(KeysFromC, AFetchMakesTheTensorsThatItIsNotGiven) {
  Described source(source_part("w", shape));
  source.c.requires_grad = true;
  std::string note = "abc";
  const std::int64_t size = 3;
  shardwire_part text{sizeof text, "note", note.data(), "uint8", 1, &size};
  text.is_bytes = true;
  const std::uint64_t version = 4;
  const shardwire_call_options put{.struct_size = sizeof put, .version = &version};
  ASSERT_TRUE(ok(shardwire_put(volume, std::array{source.c, text}.data(), 2, &put)));
  std::size_t keys = 0;
  EXPECT_TRUE(ok(shardwire_num_keys(client, nullptr, &keys)) && keys == 2);

  const Described box(poisoned_part("w", shape, Slice{{1, 1}, {2, 3}}));
  const std::array<shardwire_part, 3> parts = {
      {{.struct_size = sizeof(shardwire_part), .key = "w", .slice = &box.slice},
       {.struct_size = sizeof(shardwire_part), .key = "note"},
       box.c}};
  const auto check = [&](const shardwire_values* values) {
    ASSERT_EQ(values->count, 3);
    const shardwire_tensor& made = *values->tensors[0];
    EXPECT_STREQ(made.dtype, "int32");
    Part got = box.part;
    got.tensor = {made.data, DType::Int32, Shape(made.shape, made.shape + made.dims)};
    EXPECT_TRUE(holds(got, 1) && holds(box.part, 1));
    EXPECT_TRUE(made.version == 4 && made.requires_grad && !made.is_bytes);
    EXPECT_TRUE(values->tensors[1]->is_bytes);
    EXPECT_EQ(std::string(static_cast<const char*>(values->tensors[1]->data), 3), note);
    EXPECT_EQ(values->tensors[2]->data, box.c.data);
    shardwire_values_destroy(values);
  };
  const shardwire_values* values = nullptr;
  ASSERT_TRUE(ok(shardwire_fetch(client, parts.data(), 3, nullptr, &values, nullptr)));
  check(values);

  shardwire_transfer* transfer = nullptr;
  shardwire_report report{.struct_size = sizeof report};
  ASSERT_TRUE(ok(shardwire_fetch_async(client, parts.data(), 3, nullptr, &transfer)));
  ASSERT_TRUE(ok(shardwire_transfer_values(transfer, &values)));
  EXPECT_TRUE(ok(shardwire_transfer_wait(transfer, &report)) && report.version == 4);
  shardwire_transfer_destroy(transfer);
  check(values);
}

TEST_F(KeysFromC, APutHoldsTheOwnerOfBytesUntilItHasReadThem) {
  std::string note = "abc";
  const std::int64_t size = 3;
  const shardwire_owner owner{&note, [](void*) {},
                              [](void* held) { static_cast<std::string*>(held)->front() = 'x'; }};
  shardwire_part text{sizeof text, "note", note.data(), "uint8", 1, &size};
  text.is_bytes = true;
  text.owner = &owner;
  ASSERT_TRUE(ok(shardwire_put(volume, &text, 1, nullptr)));
  EXPECT_EQ(note, "xbc");
  shardwire_bytes* stored = nullptr;
  ASSERT_TRUE(ok(shardwire_get_bytes(client, "note", nullptr, &stored)));
  EXPECT_EQ(take_bytes(stored), "abc");
}

// As an atexit handler does.
TEST_F(KeysFromC, AThreadMayCallAfterItsThreadLocalObjectsAreDestroyed) {
  const Described source(source_part("w", shape));
  const Described out(poisoned_part("w", shape));
  ASSERT_TRUE(ok(shardwire_put(volume, &source.c, 1, nullptr)));
  std::thread([&] {
    // Made before the library's, and so destroyed after them.
    thread_local const Hold last = on_release([] { EXPECT_STREQ(shardwire_error_message(), ""); });
    shardwire_report report{.struct_size = sizeof report};
    EXPECT_TRUE(ok(shardwire_get(client, &out.c, 1, nullptr, &report)));
    EXPECT_TRUE(refused(shardwire_last_report(nullptr), "details"));
  }).join();
}

TEST_F(KeysFromC, AGetInTheBackgroundTellsItsProgressAndMayBeDestroyedWhenDone) {
  const Described source(source_part("w", shape));
  const Described out(poisoned_part("w", shape));
  ASSERT_TRUE(ok(shardwire_put(volume, &source.c, 1, nullptr)));
  struct State {
    shardwire_transfer* transfer = nullptr;
    std::uint64_t total = 0;
    std::promise<shardwire_status> status;
  } state;
  auto status = state.status.get_future();
  const shardwire_call_options options{.struct_size = sizeof options,
                                       .progress =
                                           [](void* context, std::uint64_t, std::uint64_t total) {
                                             static_cast<State*>(context)->total = total;
                                             return SHARDWIRE_OK;
                                           },
                                       .context = &state};
  ASSERT_TRUE(ok(shardwire_get_async(client, &out.c, 1, &options, &state.transfer)));
  const shardwire_values* values = nullptr;
  EXPECT_TRUE(refused(shardwire_transfer_values(state.transfer, &values), "fetch"));
  EXPECT_TRUE(refused(shardwire_transfer_on_done(state.transfer, nullptr, nullptr), "callback"));
  const auto finish = [](void* context) {
    State& self = *static_cast<State*>(context);
    const shardwire_status result = shardwire_transfer_wait(self.transfer, nullptr);
    shardwire_transfer_destroy(self.transfer);
    std::promise(std::move(self.status)).set_value(result);
  };
  ASSERT_TRUE(ok(shardwire_transfer_on_done(state.transfer, finish, &state)));
  EXPECT_EQ(status.get(), SHARDWIRE_OK);
  EXPECT_EQ(state.total, 192);
  EXPECT_TRUE(holds(out.part, 1));
}

TEST_F(KeysFromC, AnOwnerIsHeldForAsLongAsItsMemoryIsServed) {
  std::atomic<int> references = 0;
  const shardwire_owner owner{&references,
                              [](void* count) { ++*static_cast<std::atomic<int>*>(count); },
                              [](void* count) { --*static_cast<std::atomic<int>*>(count); }};
  Described source(source_part("w", shape));
  source.c.owner = &owner;
  const shardwire_call_options in_place{.struct_size = sizeof in_place, .in_place = true};
  const std::array with_bad = {source.c, shardwire_part{.struct_size = sizeof source.c}};
  EXPECT_TRUE(refused(shardwire_put(volume, with_bad.data(), 2, &in_place), "key"));
  EXPECT_EQ(references, 0);
  EXPECT_TRUE(ok(shardwire_put(volume, &source.c, 1, &in_place)));
  EXPECT_EQ(references, 1);
  shardwire_volume_close(volume);
  EXPECT_EQ(references, 0);
}

TEST_F(KeysFromC, TrackingTellsThatMemoryOnOfferHasMoved) {
  std::uint32_t writes = 0;
  Described source(source_part("w", shape));
  const void* storage = source.c.data;
  const shardwire_tracking tracking{sizeof tracking, &storage, storage, 192, &writes};
  source.c.tracking = &tracking;
  const shardwire_call_options options{.struct_size = sizeof options, .in_place = true};
  ASSERT_TRUE(ok(shardwire_put(volume, &source.c, 1, &options)));
  const Described out(poisoned_part("w", shape));
  EXPECT_TRUE(ok(shardwire_get(client, &out.c, 1, nullptr, nullptr)));
  __atomic_store_n(&storage, nullptr, __ATOMIC_RELAXED);
  EXPECT_TRUE(ends_with(SHARDWIRE_VERIFY_FAILED, shardwire_get(client, &out.c, 1, {}, {})));
  shardwire_volume_close(volume);
}

TEST_F(KeysFromC, TheLibraryAllocatesTensors) {
  const shardwire_tensor* tensor = nullptr;
  std::size_t size = 0;
  int device = 0;
  EXPECT_TRUE(ok(shardwire_element_size("bf16", &size)) && size == 2);
  EXPECT_TRUE(refused(shardwire_allocate_tensor("int32", 2, shape.data(), "tpu", &tensor), "tpu"));
  ASSERT_TRUE(ok(shardwire_allocate_tensor("int32", 2, shape.data(), nullptr, &tensor)));
  EXPECT_EQ(static_cast<const std::int32_t*>(tensor->data)[47], 0);
  EXPECT_TRUE(ok(shardwire_device_of(tensor->data, &device)) && device == -1);
  shardwire_tensor_destroy(tensor);

  ASSERT_TRUE(ok(shardwire_volume_empty(volume, "int32", 2, shape.data(), nullptr, &tensor)));
  const Described source({"w", {tensor->data, DType::Int32, shape}, {}, shape});
  fill(source.part, 3);
  const shardwire_call_options in_place{.struct_size = sizeof in_place, .in_place = true};
  ASSERT_TRUE(ok(shardwire_put(volume, &source.c, 1, &in_place)));
  const Described out(poisoned_part("w", shape));
  EXPECT_TRUE(ok(shardwire_get(client, &out.c, 1, nullptr, nullptr)) && holds(out.part, 3));
  shardwire_volume_close(volume);
  shardwire_tensor_destroy(tensor);
}

TEST(EndpointFromC, AStridedReadIsPolledAndHandlesOutliveTheirEndpoint) {
  std::string text = "a-b-c-";
  std::string out = "....";
  shardwire_endpoint* endpoint = nullptr;
  shardwire_region* source = nullptr;
  shardwire_region* destination = nullptr;
  shardwire_bytes* bytes = nullptr;
  shardwire_remote_region* remote = nullptr;
  ASSERT_TRUE(ok(shardwire_endpoint_create(nullptr, &endpoint)));
  ASSERT_TRUE(
      ok(shardwire_register_memory(endpoint, text.data(), 6, SHARDWIRE_REGION_CONSTANT, &source)));
  ASSERT_TRUE(ok(shardwire_register_memory(endpoint, out.data(), 4, 0, &destination)));
  ASSERT_TRUE(ok(shardwire_region_descriptor(source, &bytes)));
  const std::string descriptor = take_bytes(bytes);
  EXPECT_TRUE(ends_with(SHARDWIRE_INVALID_ARGUMENT,
                        shardwire_import_region(endpoint, descriptor.data(), 40, &remote)));
  ASSERT_TRUE(ok(shardwire_import_region(endpoint, descriptor.data(), descriptor.size(), &remote)));
  EXPECT_EQ(shardwire_remote_region_size(remote), 6);
  EXPECT_FALSE(shardwire_remote_region_writable(remote));

  const shardwire_loop loop{3, 2, 1};
  const std::array<shardwire_copy, 2> copies = {
      {{destination, remote, 0, 0, 1, &loop, 1}, {destination, remote, 1, 3, 1}}};
  shardwire_batch* batch = nullptr;
  shardwire_transfer* transfer = nullptr;
  EXPECT_TRUE(ends_with(SHARDWIRE_INVALID_ARGUMENT,
                        shardwire_prepare_write(endpoint, copies.data(), 2, {}, &batch),
                        "read-only"));
  ASSERT_TRUE(ok(shardwire_prepare_read(endpoint, copies.data(), 2, nullptr, &batch)));
  ASSERT_TRUE(ok(shardwire_batch_post(batch, nullptr, &transfer)));
  pollfd entry{.events = POLLIN};
  bool done = false;
  ASSERT_TRUE(ok(shardwire_transfer_fd(transfer, &entry.fd)));
  EXPECT_EQ(::poll(&entry, 1, 60'000), 1);
  EXPECT_TRUE(ok(shardwire_transfer_done(transfer, 0, &done)) && done);
  shardwire_transfer_cancel(transfer);
  EXPECT_TRUE(ok(shardwire_transfer_wait(transfer, nullptr)));
  EXPECT_EQ(out, "abc-");

  shardwire_bytes* sender = nullptr;
  ASSERT_TRUE(ok(shardwire_notify(endpoint, shardwire_remote_region_address(remote), "hi", 2, {})));
  entry.fd = shardwire_notification_fd(endpoint);
  EXPECT_EQ(::poll(&entry, 1, 0), 1);
  ASSERT_TRUE(ok(shardwire_take_notification(endpoint, 0, &bytes, &sender)));
  EXPECT_EQ(take_bytes(bytes), "hi");
  EXPECT_EQ(take_bytes(sender), shardwire_endpoint_address(endpoint));
  EXPECT_TRUE(ok(shardwire_take_notification(endpoint, 0, &bytes, nullptr)) && bytes == nullptr);

  EXPECT_TRUE(shardwire_region_size(source) == 6 && !shardwire_region_writable(source));
  shardwire_region_close(destination);
  EXPECT_TRUE(refused(shardwire_batch_run(batch, {}, {}), "closed"));
  shardwire_batch_close(batch);
  shardwire_endpoint_destroy(endpoint);
  EXPECT_TRUE(ends_with(SHARDWIRE_INVALID_ARGUMENT, shardwire_batch_run(batch, {}, {}), "closed"));
  shardwire_region_destroy(source);
  shardwire_region_destroy(destination);
  shardwire_remote_region_destroy(remote);
  shardwire_batch_destroy(batch);
  shardwire_transfer_destroy(transfer);
  shardwire_transfer_destroy(nullptr);
}

}  // namespace
}  // namespace shardwire::test
