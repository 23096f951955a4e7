#include "datapath/memory/remap_watch.hpp"

#include <sys/wait.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <iterator>
#include <thread>

#include <gtest/gtest.h>

#include "core/checked.hpp"
#include "core/mapping.hpp"
#include "tests/datapath/remapping.hpp"
#include "tests/support/peer_process.hpp"

namespace shardwire::test {
namespace {

using datapath::RemapWatch;

class Watching : public ::testing::Test {
 public:
  static constexpr std::int64_t kSize = 16 * kPage;

  void SetUp() override {
    if (!has_userfaultfd()) GTEST_SKIP() << "this host denies userfaultfd";
  }

  static void pin(RemapWatch& watch) {
    watch.before_pinning();
    watch.after_pinning();
  }

  static std::unique_ptr<RemapWatch> pinned(const std::byte* data, std::int64_t size = kSize) {
    auto watch = std::make_unique<RemapWatch>();
    watch->add(data, size);
    pin(*watch);
    return watch;
  }

  static std::int64_t count_mappings() {
    std::ifstream maps("/proc/self/maps");
    return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  }

  std::shared_ptr<Mapping> pages = Mapping::anonymous(3 * kSize);
  std::byte* middle = pages->data() + kSize;
};

TEST_F(Watching, SeesEveryRemapOfItsOwnMemoryAndNoOther) {
  for (const auto& [name, remap] : kRemappings) {
    const auto watch = pinned(middle + 100, kSize - 200);
    const auto neighbour = pinned(middle + kSize);
    remap(middle - kSize, kSize);
    EXPECT_FALSE(neighbour->is_stale()) << name;
    remap(middle + kSize, kSize);
    EXPECT_TRUE(neighbour->saw_remap()) << name;
    EXPECT_FALSE(watch->is_stale()) << name;
    remap(middle, kSize);
    EXPECT_TRUE(watch->saw_remap()) << name;
    EXPECT_TRUE(watch->is_stale()) << name;
  }
}

TEST_F(Watching, SeesTheHeapTrimmed) {
  // Another thread has another arena, so its allocations do not move the break.
  std::thread([] {
    const auto old_break = std::bit_cast<std::int64_t>(::sbrk(kSize + kPage));
    ASSERT_NE(old_break, -1);
    const auto watch = pinned(std::bit_cast<std::byte*>(round_up(old_break, kPage)));
    EXPECT_FALSE(watch->is_stale());
    ASSERT_EQ(std::bit_cast<std::int64_t>(::sbrk(0)), old_break + kSize + kPage);
    ::sbrk(-kSize - kPage);
    EXPECT_TRUE(watch->saw_remap());
  }).join();
}

TEST_F(Watching, KnowsAsSoonAsTheCallHasReturned) {
  const auto other = pinned(middle - kSize);
  for (int round = 0; round < 200; ++round) {
    const auto watch = pinned(middle);
    ASSERT_FALSE(watch->is_stale());
    ::madvise(middle, kPage, MADV_DONTNEED);
    ASSERT_TRUE(watch->is_stale());
  }
}

TEST_F(Watching, TakesNoOtherThreadsUnmapForItsOwn) {
  const auto reuse_addresses = [] {
    for (int round = 0; round < 100; ++round) {
      const auto fresh = Mapping::anonymous(kSize);
      ASSERT_FALSE(pinned(fresh->data())->saw_remap());
    }
  };
  const auto other = pinned(middle);
  const std::jthread first(reuse_addresses);
  const std::jthread second(reuse_addresses);
  reuse_addresses();
}

TEST_F(Watching, WhatItCannotWatchIsStaleOncePinned) {
  const FileDescriptor file(::memfd_create("truncatable", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(file.get(), kSize), 0);
  const Mapping of_file(kSize, PROT_READ, MAP_SHARED, file.get());
  EXPECT_TRUE(pinned(of_file.data())->is_stale());
  EXPECT_FALSE(pinned(of_file.data())->saw_remap());
  without_userfaultfd([&] {
    RemapWatch watch;
    watch.add(middle, kSize);
    watch.before_pinning();
    EXPECT_FALSE(watch.is_stale());
    watch.after_pinning();
    EXPECT_TRUE(watch.is_stale());
  });
}

TEST_F(Watching, WatchesVolumeMemory) {
  const auto slab = Mapping::shareable(kSize);
  EXPECT_FALSE(pinned(slab->data())->is_stale());
}

TEST_F(Watching, SplitsNoMapping) {
  constexpr std::int64_t kTensors = 18'432;
  const auto heap = Mapping::anonymous(2 * kTensors * kPage);
  RemapWatch watch;
  for (std::int64_t i = 0; i < kTensors; ++i) watch.add(heap->data() + (2 * i * kPage), 256);
  const std::int64_t before = count_mappings();
  pin(watch);
  // The thread brings a few.
  EXPECT_LT(count_mappings(), before + 100);
  ::madvise(heap->data() + (1001 * kPage), kPage, MADV_DONTNEED);
  EXPECT_FALSE(watch.is_stale());
  ::madvise(heap->data() + (1000 * kPage), kPage, MADV_DONTNEED);
  EXPECT_TRUE(watch.is_stale());
}

TEST_F(Watching, LeavesNothingBehindEvenWithAForkedChild) {
  const std::int64_t files = count_own("fd");
  auto watch = pinned(middle);
  const std::int64_t threads = count_own("task");
  const pid_t child = ::fork();
  if (child == 0) {
    ::munmap(middle, kSize);
    watch.reset();
    static_cast<void>(::raise(SIGSTOP));
    ::_exit(0);
  }
  int status = 0;
  ASSERT_EQ(::waitpid(child, &status, WUNTRACED), child);
  ASSERT_TRUE(WIFSTOPPED(status));
  EXPECT_FALSE(watch->is_stale());
  watch.reset();
  // If the child had the userfaultfd, this would wait for an answer from nobody.
  ::madvise(middle, kSize, MADV_DONTNEED);
  EXPECT_EQ(count_own("fd"), files);
  EXPECT_TRUE(eventually([&] { return count_own("task") < threads; }));
  ::kill(child, SIGKILL);
  ::waitpid(child, &status, 0);
}

}  // namespace
}  // namespace shardwire::test
