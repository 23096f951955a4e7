// What the C example does not show: failures, structs of other releases, and GPU memory.

#include <poll.h>

#include <array>
#include <string>
#include <thread>

#include <gtest/gtest.h>

#include "shardwire/shardwire.h"
#include "tests/support/gpu.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

::testing::AssertionResult ends_with(shardwire_status expected, shardwire_status status,
                                     const std::string& word = "") {
  const std::string message = shardwire_error_message();
  if (status == expected && message.find(word) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << shardwire_status_name(status) << ": " << message;
}

::testing::AssertionResult ok(shardwire_status status) {
  return ends_with(SHARDWIRE_OK, status);
}

std::string take_bytes(shardwire_bytes* bytes) {
  std::string text(shardwire_bytes_data(bytes), shardwire_bytes_size(bytes));
  shardwire_bytes_destroy(bytes);
  return text;
}

class KeysFromC : public ::testing::Test {
 public:
  void SetUp() override {
    const shardwire_options options{.struct_size = sizeof options, .transports = "tcp, local"};
    ASSERT_TRUE(ok(shardwire_registry_create(nullptr, &registry)));
    ASSERT_TRUE(ok(shardwire_volume_create(shardwire_registry_address(registry), {}, &volume)));
    ASSERT_TRUE(
        ok(shardwire_client_create(shardwire_registry_address(registry), &options, &client)));
  }
  void TearDown() override {
    shardwire_registry_destroy(registry);
    shardwire_volume_destroy(volume);
    shardwire_client_destroy(client);
  }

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
  shardwire_registry* registry = nullptr;
  shardwire_volume* volume = nullptr;
  shardwire_client* client = nullptr;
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
