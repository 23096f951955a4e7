#include <algorithm>
#include <functional>
#include <future>
#include <mutex>
#include <utility>

#include "tests/datapath/process_reads.hpp"
#include "tests/endpoint/two_endpoints.hpp"

namespace shardwire::test {
namespace {

class DirectPosts : public TwoEndpoints {
 public:
  void SetUp() override {
    TwoEndpoints::SetUp();
    if (IsSkipped()) return;
    queue = user->prepare_queue({*local}, {*remote});
    process_reads().bytes = 0;
  }

  void TearDown() override { process_reads().denied = false; }

  void post(bool write, std::int64_t bytes = kSize) {
    const std::int64_t zero = 0;
    const Blocks blocks{{&zero, 1}, {&zero, 1}, {&bytes, 1}};
    write ? queue->write(blocks, "done") : queue->read(blocks, "done");
  }

  static void before_next_block(std::function<void()> action) {
    const std::lock_guard lock(process_reads().mutex);
    process_reads().before_next_block = std::move(action);
  }

  std::optional<Queue> queue;
};

TEST_P(DirectPosts, LongBlocksAreCopiedOnceAndShortOnesUseTheRing) {
  for (const bool write : {false, true}) {
    for (const std::int64_t bytes : {4 * kKiB, 8 * kKiB, kSize}) {
      fill_random(ours);
      post(write, bytes);
      queue->wait();
      EXPECT_TRUE(std::equal(ours.begin(), ours.begin() + bytes, theirs.begin()));
      EXPECT_EQ(process_reads().bytes.exchange(0), bytes == 4 * kKiB ? 0 : bytes);
    }
  }
}

TEST_P(DirectPosts, APostOfManyTurnsArrivesWhole) {
  constexpr std::int64_t kLarge = (20 * kMiB) + 13;
  Bytes there = noise(kLarge);
  Bytes here(kLarge);
  const Region target = owner->register_memory(there.data(), kLarge, {.writable = true});
  queue = user->prepare_queue({user->register_memory(here.data(), kLarge)},
                              {user->import_region(target.descriptor())});
  for (const bool write : {false, true}) {
    fill_random(here);
    const Bytes expected = write ? here : there;
    post(write, kLarge);
    queue->wait();
    EXPECT_TRUE(here == expected && there == expected);
    EXPECT_EQ(process_reads().bytes.exchange(0), kLarge);
  }
  queue.reset();
}

TEST_P(DirectPosts, AReadDoesNotOvertakeAWrite) {
  const std::int64_t zero = 0;
  const std::int64_t half = kSize / 2;
  for (int round = 0; round < 20; ++round) {
    fill_random(ours);
    queue->write({{&zero, 1}, {&zero, 1}, {&half, 1}});
    queue->read({{&half, 1}, {&zero, 1}, {&half, 1}});
    queue->wait();
    ASSERT_TRUE(std::equal(ours.begin(), ours.begin() + half, ours.begin() + half));
  }
}

TEST_P(DirectPosts, AReadFailsIfItsRegionClosesDuringTheCopy) {
  before_next_block([&] { region->close(); });
  post(false);
  Completion completion;
  ASSERT_EQ(queue->poll({&completion, 1}, kLong), 1);
  EXPECT_EQ(completion.error.value().code(), kStale);
  EXPECT_TRUE(completion.error.value().partial());
  EXPECT_TRUE(owner->notifications().empty());
}

TEST_P(DirectPosts, AWriteThatItsSenderGaveUpIsNotAnnounced) {
  std::promise<void> copying;
  std::promise<void> given_up;
  before_next_block([&] {
    copying.set_value();
    given_up.get_future().wait_for(kLong);
  });
  post(true);
  copying.get_future().wait_for(kLong);
  queue->cancel();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"confirm"}, [&] { queue->wait(); }));
  given_up.set_value();
  EXPECT_TRUE(owner->notifications(Seconds(0.5)).empty());
  region->close();
}

TEST_P(DirectPosts, TheRingTakesOverWhenTheCallIsForbiddenLater) {
  process_reads().denied = true;
  post(false);
  queue->wait();
  EXPECT_TRUE(ours == original);
  fill_random(ours);
  post(true);
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {}, [&] { queue->wait(); }));
  // Only some memory may be beyond the call, which no probe would show.
  process_reads().denied = false;
  post(true);
  queue->wait();
  EXPECT_EQ(process_reads().bytes, 0);
  EXPECT_TRUE(theirs == ours);
  EXPECT_EQ(owner->notifications().size(), 2);
}

INSTANTIATE_TEST_SUITE_P(Over, DirectPosts, ::testing::Values("local"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace shardwire::test
