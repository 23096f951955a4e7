#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <optional>
#include <thread>

#include <gtest/gtest.h>

#include "core/checked.hpp"
#include "core/concurrency/deadline.hpp"
#include "core/concurrency/mailbox.hpp"
#include "core/limits.hpp"
#include "core/load_environment.hpp"
#include "core/mapping.hpp"
#include "core/tensor/dtype.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "tests/support/errors.hpp"

namespace shardwire {
namespace {

using test::fails_with;

constexpr auto kInvalid = ErrorCode::InvalidArgument;
constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
constexpr Seconds kLong{120};

TEST(DType, ReadsItsOwnNamesAndCommonOthers) {
  for (const DType dtype : kAllDTypes) {
    EXPECT_EQ(parse_dtype(to_string(dtype)), dtype);
    EXPECT_EQ(parse_dtype("torch." + std::string(to_string(dtype))), dtype);
  }
  for (const char* text : {"bf16", " BF16 ", "torch.bfloat16"}) {
    EXPECT_EQ(parse_dtype(text), DType::BFloat16) << text;
  }
  EXPECT_EQ(parse_dtype("fp16"), DType::Float16);
  EXPECT_EQ(parse_dtype("F8_E4M3"), DType::Float8E4M3);
  EXPECT_EQ(parse_dtype("long"), DType::Int64);
}

TEST(DType, SizesAndKindsMatchTheNames) {
  for (const DType dtype : kAllDTypes) {
    if (dtype > DType::Float8E5M2) break;
    const std::string name(to_string(dtype));
    const std::size_t digit = name.find_first_of("123456789");
    const std::size_t bits = digit == std::string::npos ? 8 : std::stoul(name.substr(digit));
    EXPECT_EQ(element_size(dtype), bits / 8) << name;
    EXPECT_EQ(is_floating(dtype), name.find("float") != std::string::npos) << name;
  }
}

TEST(DType, TypesThatOnlyMoveTakeWholeBytesAndAreNeverCast) {
  const std::map<DType, std::pair<std::size_t, std::int64_t>> bytes_and_values = {
      {DType::BComplex32, {4, 1}},
      {DType::Bits16, {2, 1}},
      {DType::Float4E2M1FnX2, {1, 2}},
      {DType::Float6E2M3FnX4, {3, 4}},
      {DType::Float6E3M2FnX4, {3, 4}}};
  for (const DType dtype : kAllDTypes) {
    if (dtype <= DType::Float8E5M2) continue;
    const auto listed = bytes_and_values.find(dtype);
    const bool plain = listed == bytes_and_values.end();
    EXPECT_EQ(element_size(dtype), plain ? 1 : listed->second.first) << to_string(dtype);
    EXPECT_EQ(values_per_element(dtype), plain ? 1 : listed->second.second) << to_string(dtype);
    EXPECT_FALSE(is_floating(dtype)) << to_string(dtype);
  }
}

TEST(DType, RefusesUnknownOnes) {
  EXPECT_TRUE(fails_with(kInvalid, {"'qint8'", "bf16"}, [] { parse_dtype("qint8"); }));
  for (const char* numpys : {"f4", "i4", "u4", "i2", "u1"}) {
    EXPECT_TRUE(fails_with(kInvalid, {numpys}, [&] { parse_dtype(numpys); }));
  }
  EXPECT_TRUE(fails_with(kInvalid, {"''"}, [] { parse_dtype(""); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::Unsupported, {"200"}, [] { element_size(static_cast<DType>(200)); }));
}

// Nothing but the copies' own count orders the read before the freeing, for ThreadSanitizer to see.
TEST(Error, ACopyMayBeDroppedLastOnAnotherThread) {
  std::optional<Error> ours(std::in_place, ErrorCode::PeerLost, "the peer has gone");
  std::optional<Error> theirs = ours;
  std::atomic<bool> dropped = false;
  const std::jthread other([&] {
    while (!dropped.load(std::memory_order_relaxed)) std::this_thread::yield();
    theirs.reset();
  });
  EXPECT_STREQ(ours->what(), "the peer has gone");
  ours.reset();
  dropped.store(true, std::memory_order_relaxed);
}

TEST(Checked, RefusesOverflow) {
  EXPECT_EQ(checked_add(kLargest - 1, 1), kLargest);
  EXPECT_EQ(divide_up(kLargest, 2), (kLargest / 2) + 1);
  EXPECT_EQ(round_up(65, 64), 128);
  EXPECT_TRUE(fails_with(kInvalid, {"overflows"}, [] { checked_add(kLargest, 1); }));
  EXPECT_TRUE(fails_with(kInvalid, {"overflows"}, [] { round_up(kLargest, 64); }));
}

TEST(Deadline, TimesOutNamingTheActivity) {
  Mailbox<int> mailbox;
  const Deadline deadline(Seconds{0.01});
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"0.01 s waiting for mail"},
                         [&] { mailbox.pop(deadline, "waiting for mail"); }));
  EXPECT_TRUE(deadline.expired());
  EXPECT_EQ(deadline.remaining(), Clock::duration::zero());
  mailbox.push(7);
  EXPECT_EQ(mailbox.try_pop(deadline), 7);
}

TEST(Deadline, WithinOnlyShortens) {
  EXPECT_TRUE(Deadline(kLong).within(Seconds{0}).expired());
  EXPECT_TRUE(Deadline(Seconds{0}).within(kLong).expired());
}

TEST(Deadline, TakesInfinityButNoNegativeTime) {
  EXPECT_GT(Deadline(Seconds{INFINITY}).remaining(), std::chrono::years(1));
  for (const double seconds : {-1.0, std::nan("")}) {
    EXPECT_TRUE(fails_with(kInvalid, {"timeout"}, [&] { Deadline(Seconds{seconds}).check(""); }));
  }
}

TEST(Deadline, AWaitEndsOnAnItemOrAStopRequest) {
  Mailbox<int> mailbox;
  std::stop_source stop;
  const Deadline deadline(kLong, stop.get_token());
  const std::jthread sender([&] { mailbox.push(7); });
  EXPECT_EQ(mailbox.pop(deadline, "waiting"), 7);
  const std::jthread canceller([&] { stop.request_stop(); });
  EXPECT_TRUE(fails_with(ErrorCode::Cancelled, {"cancelled"},
                         [&] { deadline.within(kLong).sleep(kLong); }));
  EXPECT_FALSE(deadline.expired());
}

TEST(InterruptScope, EndsAWaitWithoutHoldingItsLockDuringThePoll) {
  std::mutex mutex;
  std::condition_variable_any changed;
  std::unique_lock lock(mutex);
  int polls = 0;
  const InterruptScope scope([&] {
    EXPECT_FALSE(lock.owns_lock());
    return ++polls == 2;
  });
  EXPECT_TRUE(fails_with(ErrorCode::Cancelled, {"interrupted"}, [&] {
    Deadline(kLong).wait(changed, lock, [] { return false; }, "waiting");
  }));
  EXPECT_EQ(polls, 2);
  EXPECT_TRUE(lock.owns_lock());
}

TEST(InterruptScope, OnlyTheInnermostOfThisThreadCounts) {
  const auto nap = [] { Deadline(kLong).sleep(Seconds{0.08}); };
  const InterruptScope outer([] { return true; });
  std::jthread([&] { EXPECT_NO_THROW(nap()); }).join();
  {
    const InterruptScope inner([] { return false; });
    EXPECT_NO_THROW(nap());
  }
  EXPECT_TRUE(fails_with(ErrorCode::Cancelled, {"interrupted"}, nap));
}

TEST(Mapping, APeerSeesWritesButCanChangeNothing) {
  constexpr std::int64_t kSize = 64 * kKiB;
  const auto owner = Mapping::shareable(kSize);
  const FileDescriptor file(::dup(owner->fd()));
  const auto peer = Mapping::of_peer(file, kSize);
  owner->data()[kSize - 1] = std::byte{42};
  EXPECT_EQ(peer->data()[kSize - 1], std::byte{42});

  EXPECT_EQ(::mmap(nullptr, kSize, PROT_WRITE, MAP_SHARED, file.get(), 0), MAP_FAILED);
  EXPECT_EQ(::mprotect(peer->data(), kSize, PROT_READ | PROT_WRITE), -1);
  EXPECT_EQ(::pwrite(file.get(), "x", 1, 0), -1);
  EXPECT_EQ(::ftruncate(file.get(), kSize / 2), -1);
  EXPECT_EQ(::ftruncate(file.get(), kSize * 2), -1);
}

TEST(Mapping, LargeOnesStartOnAHugePageAndHoldZeros) {
  constexpr std::int64_t kSize = (4 * kMiB) + 1;
  const auto owner = Mapping::shareable(kSize);
  const auto peer = Mapping::of_peer(FileDescriptor(::dup(owner->fd())), kSize);
  for (const auto& mapping : {owner, peer, Mapping::anonymous(kSize)}) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(mapping->data()) % (2 * kMiB), 0);
    EXPECT_EQ(std::count(mapping->data(), mapping->data() + kSize, std::byte{}), kSize);
  }
  owner->data()[2 * kMiB] = std::byte{42};
  EXPECT_EQ(peer->data()[2 * kMiB], std::byte{42});
}

TEST(Mapping, RefusesAFileThatIsShortOrCouldShrink) {
  const FileDescriptor unsealed(::memfd_create("unsealed", MFD_ALLOW_SEALING));
  ASSERT_EQ(::ftruncate(unsealed.get(), 4096), 0);
  EXPECT_TRUE(
      fails_with(ErrorCode::Unsupported, {"sealed"}, [&] { Mapping::of_peer(unsealed, 4096); }));
  const FileDescriptor sealed(::dup(Mapping::shareable(4096)->fd()));
  EXPECT_TRUE(
      fails_with(ErrorCode::Unsupported, {"4097"}, [&] { Mapping::of_peer(sealed, 4097); }));
}

TEST(Mapping, RefusesMoreThanTheMachineHas) {
  EXPECT_TRUE(
      fails_with(ErrorCode::LimitExceeded, {"1.00 EiB"}, [] { Mapping::shareable(kGiB * kGiB); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::LimitExceeded, {"1.00 EiB"}, [] { Mapping::anonymous(kGiB * kGiB); }));
}

TEST(Tensor, CountsElementsOfSoundShapesOnly) {
  EXPECT_EQ(count_elements({}), 1);
  EXPECT_EQ(count_elements({3, 0}), 0);
  EXPECT_EQ(count_bytes({3, 5}, DType::BFloat16), 30);
  EXPECT_TRUE(fails_with(kInvalid, {"[3, -1]"}, [] { count_elements({3, -1}); }));
  EXPECT_TRUE(fails_with(kInvalid, {"overflows"}, [] { count_elements({0, kLargest, 2}); }));
  EXPECT_TRUE(fails_with(kInvalid, {"overflows"}, [] { count_bytes({kLargest}, DType::Int16); }));
  EXPECT_TRUE(
      fails_with(ErrorCode::LimitExceeded, {"65"}, [] { count_elements(Shape(kMaxRank + 1, 1)); }));
}

TEST(Tensor, DenseStridesFollowTheOrder) {
  EXPECT_EQ(dense_strides({2, 0, 4}, 2), (Shape{8, 8, 2}));
  const std::vector<std::size_t> channels_last = {0, 2, 3, 1};
  EXPECT_EQ(dense_strides({2, 3, 4, 5}, 1, channels_last), (Shape{60, 1, 15, 3}));
}

TEST(Tensor, ByteStridesRefuseMalformedAndSparseViews) {
  TensorView view = allocate_tensor({2, 3}, DType::Float32);
  const auto strides = [&] { return byte_strides(view); };
  EXPECT_EQ(strides(), (Shape{12, 4}));
  view.strides = {0, -2};
  EXPECT_EQ(strides(), (Shape{0, -8}));
  view.strides = {1};
  EXPECT_TRUE(fails_with(kInvalid, {"[1]", "[2, 3]"}, strides));
  view.strides = {kLargest, 1};
  EXPECT_TRUE(fails_with(kInvalid, {"overflows"}, strides));
  view.data = nullptr;
  EXPECT_TRUE(fails_with(kInvalid, {"no data"}, strides));
  view.properties.layout = TensorLayout::SparseCsr;
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"sparse_csr"}, strides));
}

TEST(Tensor, NewOnesAreZeroedAndAligned) {
  for (const std::int64_t size : Shape{0, 100, kMiB + 1}) {
    const TensorView tensor = allocate_tensor({size}, DType::UInt8);
    const auto* bytes = static_cast<const char*>(tensor.data);
    ASSERT_NE(bytes, nullptr);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(bytes) % 64, 0);
    EXPECT_EQ(std::count(bytes, bytes + size, 0), size);
  }
}

TEST(Text, FormatsSizesListsAndTables) {
  EXPECT_EQ(format_bytes(1023), "1023 B");
  EXPECT_EQ(format_bytes(3 * kMiB / 2), "1.50 MiB");
  EXPECT_EQ(join({"a", "b", "c"}, ", ", 2), "a, b and 1 more");
  EXPECT_EQ(format_table({{"key", "size"}, {"w", "8"}}, 1), "key  size\nw       8\n");
}

TEST(LoadEnvironment, EndsWithItsScopeAndKeepsNoSecondCopy) {
  static constexpr std::array kSettings = {"SHARDWIRE_TEST_SETTING=1"};
  const auto environment_within = [] {
    const LoadEnvironment settings(kSettings);
    EXPECT_STREQ(std::getenv("SHARDWIRE_TEST_SETTING"), "1");
    return environ;
  };
  char* const* const first = environment_within();
  EXPECT_EQ(std::getenv("SHARDWIRE_TEST_SETTING"), nullptr);
  EXPECT_EQ(environment_within(), first);
}

}  // namespace
}  // namespace shardwire
