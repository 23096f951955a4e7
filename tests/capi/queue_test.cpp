#include <array>
#include <string>

#include <gtest/gtest.h>

#include "tests/capi/fixture.hpp"

namespace shardwire::test {
namespace {

class QueueFromC : public ::testing::Test {
 public:
  void SetUp() override {
    const shardwire_options options{
        .struct_size = sizeof options, .transports = "tcp", .spin = 1e-5};
    ASSERT_TRUE(ok(shardwire_endpoint_create(&options, &owner)));
    ASSERT_TRUE(ok(shardwire_endpoint_create(&options, &reader)));
    ASSERT_TRUE(ok(shardwire_register_memory(reader, mine.data(), 6, 0, &local)));
    for (const int i : {0, 1}) {
      shardwire_bytes* bytes = nullptr;
      ASSERT_TRUE(ok(shardwire_register_memory(owner, theirs.at(i).data(), 6,
                                               SHARDWIRE_REGION_WRITABLE, &served.at(i))));
      ASSERT_TRUE(ok(shardwire_region_descriptor(served.at(i), &bytes)));
      const std::string text = take_bytes(bytes);
      ASSERT_TRUE(ok(shardwire_import_region(reader, text.data(), text.size(), &remote.at(i))));
    }
    const shardwire_queue_options two{.struct_size = sizeof two, .depth = 2};
    ASSERT_TRUE(ok(shardwire_prepare_queue(reader, &local, 1, remote.data(), 2, &two, &queue)));
  }
  void TearDown() override {
    shardwire_endpoint_destroy(owner);
    shardwire_endpoint_destroy(reader);
    shardwire_queue_destroy(queue);
    for (shardwire_region* each : {local, served[0], served[1]}) shardwire_region_destroy(each);
    for (shardwire_remote_region* each : remote) shardwire_remote_region_destroy(each);
  }

  shardwire_completion next() const {
    shardwire_completion completion{};
    std::size_t count = 0;
    EXPECT_TRUE(ok(shardwire_queue_poll(queue, 60, &completion, 1, &count)) && count == 1);
    return completion;
  }

  std::string mine = "......";
  std::array<std::string, 2> theirs = {"abcdef", "ABCDEF"};
  const std::array<std::int64_t, 2> here = {0, 3};
  const std::array<std::int64_t, 2> there = {4, 1};
  shardwire_blocks blocks{.struct_size = sizeof blocks,
                          .count = 2,
                          .local_offsets = here.data(),
                          .remote_offsets = there.data(),
                          .length = 2};
  shardwire_endpoint* owner = nullptr;
  shardwire_endpoint* reader = nullptr;
  shardwire_region* local = nullptr;
  std::array<shardwire_region*, 2> served{};
  std::array<shardwire_remote_region*, 2> remote{};
  shardwire_queue* queue = nullptr;
};

TEST_F(QueueFromC, EachPostHasItsOwnBlocksAndNotification) {
  std::uint64_t post = 0;
  blocks.remote_region = 1;
  ASSERT_TRUE(ok(shardwire_queue_read(queue, &blocks, nullptr, &post)));
  const shardwire_completion read = next();
  EXPECT_TRUE(read.post == post && read.status == SHARDWIRE_OK);
  EXPECT_STREQ(read.message, "");
  EXPECT_EQ(mine, "EF.BC.");

  const std::array<std::int64_t, 2> lengths = {1, 3};
  const std::array<std::int64_t, 2> regions = {1, 0};
  blocks.lengths = lengths.data();
  blocks.remote_regions = regions.data();
  mine.replace(0, 6, "012345");
  const shardwire_call_options hi{.struct_size = sizeof hi, .notify = "hi", .notify_size = 2};
  ASSERT_TRUE(ok(shardwire_queue_write(queue, &blocks, &hi, nullptr)));
  ASSERT_TRUE(ok(shardwire_queue_write(queue, nullptr, &hi, nullptr)));
  EXPECT_TRUE(ends_with(SHARDWIRE_LIMIT_EXCEEDED, shardwire_queue_write(queue, {}, &hi, {})));
  ASSERT_TRUE(ok(shardwire_queue_wait(queue)));
  shardwire_bytes* bytes = nullptr;
  for (int i = 0; i < 2; ++i) {
    ASSERT_TRUE(ok(shardwire_take_notification(owner, 60, &bytes, nullptr)));
    EXPECT_EQ(take_bytes(bytes), "hi");
  }
  EXPECT_EQ(theirs[0] + theirs[1], "a345efABCD0F");

  int fd = -1;
  EXPECT_TRUE(ok(shardwire_queue_fd(queue, &fd)) && fd >= 0);
  ASSERT_TRUE(ok(shardwire_queue_transport(queue, &bytes)));
  EXPECT_EQ(take_bytes(bytes), "tcp");
}

TEST_F(QueueFromC, FailuresComeFromThePostOrInItsCompletion) {
  shardwire_region_close(served[0]);
  ASSERT_TRUE(ok(shardwire_queue_read(queue, &blocks, nullptr, nullptr)));
  const shardwire_completion revoked = next();
  EXPECT_EQ(revoked.status, SHARDWIRE_VERSION_REVOKED);
  EXPECT_STRNE(revoked.message, "");

  const shardwire_call_options timed{.struct_size = sizeof timed, .timeout = 1};
  EXPECT_TRUE(refused(shardwire_queue_read(queue, &blocks, &timed, nullptr), "timeout"));
  blocks.remote_offsets = nullptr;
  EXPECT_TRUE(refused(shardwire_queue_read(queue, &blocks, nullptr, nullptr), "remote_offsets"));
  std::size_t count = 0;
  EXPECT_TRUE(refused(shardwire_queue_poll(queue, 0, nullptr, 1, &count), "completions"));
  shardwire_region* none = nullptr;
  EXPECT_TRUE(
      refused(shardwire_prepare_queue(reader, &none, 1, remote.data(), 2, {}, &queue), "local"));
  const shardwire_options negative{.struct_size = sizeof negative, .spin = -1};
  EXPECT_TRUE(refused(shardwire_endpoint_create(&negative, &owner), "spin"));
  shardwire_queue_cancel(queue);
  shardwire_queue_close(queue);
  EXPECT_TRUE(refused(shardwire_queue_read(queue, nullptr, nullptr, nullptr), "closed"));
}

}  // namespace
}  // namespace shardwire::test
