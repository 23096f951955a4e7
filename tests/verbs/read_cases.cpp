// What must hold on any device. These cases run against the double and against a real driver.
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <span>
#include <thread>

#include <gtest/gtest.h>

#include "core/limits.hpp"
#include "tests/support/errors.hpp"
#include "tests/verbs/rig.hpp"

namespace shardwire::test {
namespace {

using transport::Access;

class VerbsReads : public ::testing::Test {
 protected:
  void SetUp() override {
    const std::optional<Cable> cable = prepare_cable();
    if (!cable) GTEST_SKIP() << "there is no RDMA device; `./dev softroce` provides some";
    cable_ = *cable;
    rig_.emplace(connected_rig(cable_));
  }

  void TearDown() override {
    rig_.reset();
    check_aftermath();
  }

  Cable cable_;
  std::optional<Rig> rig_;
};

/// Lays the loops out on one side in a random order, with random gaps and directions.
void scatter(std::mt19937& random, StridedCopy& copy, std::int64_t StridedCopy::Loop::* stride,
             std::int64_t& offset) {
  std::vector<std::size_t> order(copy.loops.size());
  std::iota(order.rbegin(), order.rend(), 0);
  if (random() % 2 == 0) std::ranges::shuffle(order, random);
  offset = static_cast<std::int64_t>(random() % 100);
  std::int64_t extent = copy.run_length;
  for (const std::size_t index : order) {
    StridedCopy::Loop& loop = copy.loops[index];
    if (random() % 2 == 0) extent += static_cast<std::int64_t>(random() % 9);
    const bool backwards = random() % 5 == 0;
    loop.*stride = backwards ? -extent : extent;
    if (backwards) offset += (loop.count - 1) * extent;
    extent *= loop.count;
  }
}

TEST_F(VerbsReads, AContiguousRangeIsOneRead) {
  const Source source = rig_->publish(kMiB);
  const Buffer target = rig_->destination(kMiB);
  EXPECT_EQ(rig_->read_exactly(source, target, {{.run_length = kMiB}}), 1);
  EXPECT_EQ(rig_->read_exactly(source, target, {{kMiB - 1, 7, 1}}), 1);
  EXPECT_EQ(rig_->read_exactly(source, target, {}), 0);
}

TEST_F(VerbsReads, RunsThatTouchAtTheSourceShareARead) {
  const Source source = rig_->publish(64 * kKiB);
  const Buffer target = rig_->destination(64 * kKiB);
  const std::int64_t entries = source.remote->model().scatter_entries;
  ASSERT_GT(entries, 1);
  const auto reads = [&](std::int64_t runs, std::int64_t pitch) {
    return rig_->read_exactly(source, target, {{.run_length = 24, .loops = {{runs, 24, pitch}}}});
  };
  EXPECT_EQ(reads(3 * entries, 40), 3);
  EXPECT_EQ(reads((3 * entries) + 1, 40), 4);
  EXPECT_EQ(reads(1000, 24), 1);
}

TEST_F(VerbsReads, SegmentsThatTouchAtTheSourceShareARequest) {
  constexpr std::int64_t kPiece = 24;
  const Source source = rig_->publish(4 * kKiB, Access::Writable);
  const Source other = rig_->publish(5 * kKiB);
  const std::int64_t entries = source.remote->model().scatter_entries;
  std::vector<Buffer> targets;
  std::vector<transport::Segment> segments;
  for (std::int64_t i = 0; i <= 2 * entries; ++i) {
    const Buffer& target = targets.emplace_back(rig_->destination(kPiece, Access::Both));
    segments.push_back({source.remote.get(), target.registration.get(), {i * kPiece, 0, kPiece}});
  }
  const auto requests = [&](std::int64_t count, bool write = false) {
    if (write) source.poison();
    for (std::int64_t i = 0; i < count && !write; ++i) targets[i].poison();
    const transport::Outcome outcome =
        rig_->start({segments.begin(), segments.begin() + count}, write).outcome.get();
    EXPECT_EQ(code_of(outcome), std::nullopt);
    for (std::int64_t i = 0; i < count; ++i) {
      const Source& from = segments[i].source == source.remote.get() ? source : other;
      EXPECT_FALSE(targets[i].poisoned());
      EXPECT_TRUE(std::ranges::equal(
          targets[i].bytes(),
          std::span(from.mapping->data() + segments[i].copy.source_offset, kPiece)));
    }
    return outcome.operations;
  };
  EXPECT_EQ(requests(2 * entries), 2);
  EXPECT_EQ(requests((2 * entries) + 1), 3);
  EXPECT_EQ(requests((2 * entries) + 1, true), 3 + 1);
  ++segments[2].copy.source_offset;
  EXPECT_EQ(requests(3), 2) << "a gap ends the request";
  segments[0].source = other.remote.get();
  EXPECT_EQ(requests(2), 2) << "and so does another region";
}

TEST_F(VerbsReads, ARequestRunsOnFromOneStridedSegmentIntoTheNext) {
  const Source source = rig_->publish(64 * kKiB);
  const Buffer target = rig_->destination(64 * kKiB);
  const std::int64_t entries = source.remote->model().scatter_entries;
  std::vector<StridedCopy> strided(entries);
  std::vector<StridedCopy> adjoining(1000);
  for (std::int64_t i = 0; i < entries; ++i) {
    strided[i] = {i * 7 * 24, (entries - i) * 7 * 40, 24, {{7, 24, 40}}};
  }
  for (std::int64_t i = 0; i < std::ssize(adjoining); ++i) adjoining[i] = {i * 24, i * 24, 24};
  EXPECT_EQ(rig_->read_exactly(source, target, strided), 7);
  EXPECT_EQ(rig_->read_exactly(source, target, adjoining), 1);
}

TEST_F(VerbsReads, RandomCopiesMatchTheReference) {
  const Source source = rig_->publish(64 * kKiB);
  const Source writable = rig_->publish(64 * kKiB, Access::Writable);
  const Buffer target = rig_->destination(3 * 64 * kKiB);
  for (unsigned seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    std::vector<StridedCopy> copies(1 + (random() % 3));
    std::int64_t base = 0;
    for (StridedCopy& copy : copies) {
      copy.run_length = static_cast<std::int64_t>(1 + (random() % 100));
      copy.loops.resize(random() % 4);
      for (auto& loop : copy.loops) loop.count = static_cast<std::int64_t>(1 + (random() % 7));
      scatter(random, copy, &StridedCopy::Loop::source_stride, copy.source_offset);
      scatter(random, copy, &StridedCopy::Loop::destination_stride, copy.destination_offset);
      copy.destination_offset += std::exchange(base, base + (64 * kKiB));
    }
    EXPECT_NO_THROW(rig_->read_exactly(source, target, copies)) << "seed " << seed;
    EXPECT_NO_THROW(rig_->write_exactly(writable, target, copies)) << "seed " << seed;
  }
}

TEST_F(VerbsReads, AWriteGathersAndEndsWithOneRead) {
  const Source remote = rig_->publish(2 * kMiB, Access::Writable);
  ASSERT_TRUE(remote.remote->model().writable);
  const std::int64_t entries = remote.remote->model().scatter_entries;
  for (const Access access : {Access::Both, Access::Writable}) {
    const Buffer local = rig_->destination(2 * kMiB, access);
    EXPECT_EQ(rig_->write_exactly(remote, local, {{.run_length = 2 * kMiB}}), 2 + 1);
    EXPECT_EQ(rig_->write_exactly(remote, local, {{5, 9, 24, {{3 * entries, 24, 40}}}}), 3 + 1);
    EXPECT_EQ(rig_->write_exactly(remote, local, {every_other_run(1000, 8)}), 1000 + 1);
    EXPECT_EQ(rig_->read_exactly(remote, local, {every_other_run(10, 3)}), 10);
  }
}

TEST_F(VerbsReads, TheDeviceRefusesWritesToMemoryThatIsNotOpenForThem) {
  const Buffer local = rig_->destination(kKiB, Access::Both);
  for (const Access access : {Access::Published, Access::Both, Access::Writable}) {
    Source remote = rig_->publish(kKiB, access);
    EXPECT_EQ(remote.remote->model().writable, access == Access::Writable);
    if (access == Access::Writable) remote.registration.reset();
    const std::vector<std::byte> before = remote.bytes();
    Read write = rig_->start(remote, local, {{.run_length = kKiB}}, true);
    EXPECT_EQ(code_of(write.outcome.get()), ErrorCode::VersionRevoked);
    EXPECT_EQ(remote.bytes(), before);
    rig_->connect();
    rig_->read_exactly(rig_->publish(kKiB, access), local, {{.run_length = kKiB}});
  }
}

TEST_F(VerbsReads, AHundredTimesMoreReadsThanTheQueueHoldsAllFinish) {
  constexpr std::int64_t kRuns = 100 * 256;
  const Source source = rig_->publish(16 * kRuns);
  const Buffer target = rig_->destination(8 * kRuns);
  const auto descriptors = count_entries("/proc/self/fd");
  EXPECT_EQ(rig_->read_exactly(source, target, {every_other_run(kRuns, 8)}), kRuns);
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
}

TEST_F(VerbsReads, PublishesUnalignedReadOnlyMemory) {
  Source source = rig_->publish(64 * kKiB);
  source.registration.reset();
  ASSERT_EQ(::mprotect(source.mapping->data(), source.mapping->size(), PROT_READ), 0);
  const transport::Memory inner{.data = source.mapping->data() + 4001, .size = 9000};
  source.registration = rig_->owner->register_memory(inner, transport::Access::Published);
  const std::array regions{transport::RegionDescription{1, 9000, source.registration->describe()}};
  source.remote = rig_->channel->import(regions, Deadline(Seconds(60))).at(0);

  const Buffer target = rig_->destination(9000);
  EXPECT_EQ(code_of(rig_->start(source, target, {{.run_length = 9000}}).outcome.get()),
            std::nullopt);
  EXPECT_TRUE(std::equal(inner.data, inner.data + inner.size, target.mapping->data()));
}

TEST_F(VerbsReads, NothingIsWrittenAfterACancelledJobEnds) {
  const Source source = rig_->publish(2 * kMiB);
  const Buffer target = rig_->destination(kMiB);
  for (const std::int64_t run_length : {std::int64_t{64}, kMiB}) {
    StridedCopy endless = every_other_run(kMiB / run_length, run_length);
    endless.loops.insert(endless.loops.begin(), {.count = 1 << 30});
    Read read = rig_->start(source, target, {endless});
    rig_->channel->cancel(read.id);
    EXPECT_EQ(code_of(read.outcome.get()), ErrorCode::Cancelled);
    target.poison();
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    EXPECT_TRUE(target.poisoned());
    rig_->channel->cancel(read.id);
    rig_->connect();
  }
}

TEST_F(VerbsReads, WithdrawnMemoryFailsItsReadAndANewChannelWorks) {
  Source kept = rig_->publish(4 * kKiB);
  Source withdrawn = rig_->publish(4 * kKiB);
  const Buffer target = rig_->destination(4 * kKiB);
  withdrawn.registration.reset();

  Read culprit = rig_->start(withdrawn, target, {every_other_run(100, 8)});
  Read bystander = rig_->start(kept, target, {every_other_run(100, 8)});
  EXPECT_EQ(code_of(culprit.outcome.get()), ErrorCode::VersionRevoked);
  const transport::Outcome caught = bystander.outcome.get();
  EXPECT_EQ(code_of(caught), ErrorCode::PeerLost);
  EXPECT_TRUE(caught.bystander);
  EXPECT_FALSE(rig_->channel->healthy());
  EXPECT_TRUE(target.poisoned());

  rig_->connect();
  rig_->import(kept);
  EXPECT_EQ(rig_->read_exactly(kept, target, {every_other_run(100, 8)}), 100);
  EXPECT_TRUE(rig_->channel->healthy());
}

TEST_F(VerbsReads, AVanishedOwnerIsPeerLost) {
  const Source source = rig_->publish(64 * kKiB);
  const Buffer target = rig_->destination(64 * kKiB);
  rig_->owner_state.reset();
  const auto outcome = rig_->start(source, target, {every_other_run(1000, 8)}).outcome.get();
  ASSERT_EQ(code_of(outcome), ErrorCode::PeerLost);
  EXPECT_FALSE(outcome.bystander);
  EXPECT_NE(std::string(outcome.error->what()).find("owner:1"), std::string::npos);
  EXPECT_FALSE(rig_->channel->healthy());
  EXPECT_TRUE(target.poisoned());
}

TEST_F(VerbsReads, RefusesDescriptionsThatDoNotFit) {
  const Source source = rig_->publish(4 * kKiB);
  const auto import = [&](const transport::RegionDescription& region) {
    rig_->channel->import(std::span(&region, 1), Deadline(Seconds(60)));
  };
  transport::RegionDescription region = source.description();
  ++region.size;
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"4097", "4096"}, [&] { import(region); }));
  region.details.resize(region.details.size() / 2);
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"malformed"}, [&] { import(region); }));

  const Rig other = connected_rig(cable_);
  const Source foreign = other.publish(4 * kKiB);
  EXPECT_TRUE(
      fails_with(ErrorCode::PeerLost, {"another process"}, [&] { import(foreign.description()); }));
}

TEST_F(VerbsReads, APolledJobEndsOnTheCallersThreadUntilItStopsPolling) {
  const Source source = rig_->publish(kKiB);
  const Buffer target = rig_->destination(kKiB);
  const auto start = [&] {
    const auto ended = std::make_shared<std::promise<std::thread::id>>();
    auto thread = ended->get_future();
    rig_->channel->read(
        {.segments = {{source.remote.get(), target.registration.get(), {.run_length = kKiB}}},
         .polled = true,
         .done = [ended](const auto&) { ended->set_value(std::this_thread::get_id()); }});
    return thread;
  };
  // The poller wakes once more, for the event that it had asked for.
  int on_this_thread = 0;
  for (int job = 0; job < 20; ++job) {
    auto thread = start();
    while (thread.wait_for(Seconds(1e-3)) != std::future_status::ready) rig_->channel->poll();
    on_this_thread += thread.get() == std::this_thread::get_id() ? 1 : 0;
  }
  EXPECT_GE(on_this_thread, 19);
  auto left = start();
  rig_->channel->stop_polling();
  EXPECT_EQ(left.wait_for(Seconds(60)), std::future_status::ready);
  auto overtaken = start();
  rig_->read_exactly(source, rig_->destination(kKiB), {{.run_length = kKiB}});
  EXPECT_EQ(overtaken.wait_for(Seconds(60)), std::future_status::ready);
}

class VerbsMessages : public VerbsReads {
 protected:
  void SetUp() override {
    VerbsReads::SetUp();
    if (IsSkipped()) return;
    EXPECT_FALSE(rig_->channel->takes_messages());
    receiving_ = rig_->owner->receive_messages([this](std::string_view message) {
      const std::lock_guard lock(mutex_);
      lengths_.push_back(std::ssize(message));
      EXPECT_EQ(std::memcmp(message.data(), text_->mapping->data() + 1, message.size()), 0);
    });
    rig_->connect();
    ASSERT_TRUE(rig_->channel->takes_messages());
    text_ = rig_->destination(kKiB);
    std::iota(reinterpret_cast<char*>(text_->mapping->data()),
              reinterpret_cast<char*>(text_->mapping->data()) + 100, 0);
  }

  void TearDown() override {
    receiving_.reset();
    text_.reset();
    VerbsReads::TearDown();
  }

  std::future<transport::Outcome> send(std::int64_t length,
                                       std::vector<transport::Segment> first = {}) {
    const auto ended = std::make_shared<std::promise<transport::Outcome>>();
    auto outcome = ended->get_future();
    rig_->channel->read(
        {.segments = std::move(first),
         .message = {{text_->registration.get(), 1, length}},
         .done = [ended](transport::Outcome end) { ended->set_value(std::move(end)); }});
    return outcome;
  }

  std::mutex mutex_;  ///< Holding it stalls the owner.
  std::vector<std::int64_t> lengths_;
  std::optional<Buffer> text_;
  std::optional<Hold> receiving_;
};

TEST_F(VerbsMessages, WaitForAStalledOwnerAndOutlastTheChannel) {
  std::vector<std::int64_t> lengths(150);
  std::iota(lengths.rbegin(), lengths.rend(), transport::kMaxMessageBytes - 149);
  std::vector<std::future<transport::Outcome>> outcomes;
  outcomes.reserve(lengths.size());
  std::unique_lock stalled(mutex_);
  for (const std::int64_t length : lengths) outcomes.push_back(send(length));
  EXPECT_EQ(outcomes.back().wait_for(Seconds(0.2)), std::future_status::timeout);
  stalled.unlock();
  for (auto& outcome : outcomes) EXPECT_FALSE(outcome.get().error);
  rig_->owner_state.reset();
  rig_->owner->poll_messages();
  const std::lock_guard lock(mutex_);
  EXPECT_EQ(lengths_, lengths);
}

TEST_F(VerbsMessages, FollowOnlyAReadThatSucceeds) {
  Source source = rig_->publish(kKiB);
  const Buffer target = rig_->destination(kKiB);
  const transport::Segment all{
      source.remote.get(), target.registration.get(), {.run_length = kKiB}};
  EXPECT_FALSE(send(1, {all}).get().error);
  EXPECT_EQ(target.bytes(), source.bytes());
  source.registration.reset();
  EXPECT_EQ(code_of(send(2, {all}).get()), ErrorCode::VersionRevoked);
  rig_->owner->poll_messages();
  const std::lock_guard lock(mutex_);
  EXPECT_EQ(lengths_, std::vector<std::int64_t>{1});
}

TEST_F(VerbsReads, EightThreadsShareAChannel) {
  const Source source = rig_->publish(64 * kKiB);
  std::vector<std::future<std::uint64_t>> threads;
  for (std::int64_t length = 1; length <= 8; ++length) {
    threads.push_back(std::async(std::launch::async, [&, length] {
      std::uint64_t reads = 0;
      for (int turn = 0; turn < 10; ++turn) {
        reads += rig_->read_exactly(source, rig_->destination(kKiB), {every_other_run(50, length)});
      }
      return reads;
    }));
  }
  for (auto& thread : threads) EXPECT_EQ(thread.get(), 500);
}

}  // namespace
}  // namespace shardwire::test
