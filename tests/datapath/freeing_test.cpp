// Volume memory that is freed goes back to the system, at the owner and at its readers.
#include <sys/resource.h>

#include <fstream>
#include <map>
#include <sstream>

#include "core/limits.hpp"
#include "tests/datapath/pages_fixture.hpp"

namespace shardwire::test {
namespace {

/// The sizes of the memfds that this process has mapped, as an owner or as a reader.
std::int64_t shared_bytes() {
  std::map<std::string, std::int64_t> sizes;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/memfd:shardwire") == std::string::npos) continue;
    std::int64_t begin = 0;
    std::int64_t end = 0;
    char dash = 0;
    std::string word;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> word >> word >> word >> word;
    sizes[word] = end - begin;  // By inode.
  }
  std::int64_t total = 0;
  for (const auto& [inode, size] : sizes) total += size;
  return total;
}

std::int64_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  std::int64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:") status >> kibibytes;
  }
  return kibibytes * kKiB;
}

class Freeing : public OverHostTransport {
 public:
  /// One slab for the tiny blocks, and the spare.
  static constexpr std::int64_t kSlack = 2 * kMiB;

  void SetUp() override {
    ASSERT_EQ(::getrlimit(RLIMIT_NOFILE, &files), 0);
    // So that the connection and its memory are there.
    volume.put(source_part("first", {4}));
    client.get("first");
    shared_before = shared_bytes();
    pinned_before = pinned_bytes();
  }
  void TearDown() override { ::setrlimit(RLIMIT_NOFILE, &files); }

  static std::string big(int i) { return fmt::format("big{}", i); }
  static std::string tiny(int i) { return fmt::format("tiny{}", i); }

  /// The reader reads a little of each, so that it has them all imported.
  void put_in_turn(int count, const Part& part) {
    for (int i = 0; i < count; ++i) {
      volume.put(big(i), part.tensor);
      volume.put(source_part(tiny(i), {4}, {}, i));
      client.get(poisoned_part(big(i), part.tensor.shape, Slice{{0}, {4}}));
    }
  }

  void expect_no_more_than(std::int64_t bytes) const {
    EXPECT_TRUE(eventually([&] {
      return shared_bytes() - shared_before <= bytes + kSlack &&
             pinned_bytes() - pinned_before <= bytes + kSlack;
    })) << "shared: "
        << shared_bytes() - shared_before << ", pinned: " << pinned_bytes() - pinned_before;
  }

  void free_between_tiny_ones(int count, std::int64_t size) {
    put_in_turn(count, source_part("", {size / 4}));
    EXPECT_GE(shared_bytes() - shared_before, count * size);
    if (rdma()) {
      EXPECT_GE(pinned_bytes() - pinned_before, count * size);
    }
    for (int i = 0; i < count; ++i) client.delete_key(big(i));
    expect_no_more_than(0);
    for (int i = 0; i < count; ++i) EXPECT_TRUE(holds({"", client.get(tiny(i))}, i));
  }

  Volume volume = make_volume();
  Client client = make_client();
  rlimit files{};
  std::int64_t shared_before = 0;
  std::int64_t pinned_before = 0;
};

INSTANTIATE_TEST_SUITE_P(All, Freeing, ::testing::ValuesIn(host_ways()),
                         ::testing::PrintToStringParamName());

TEST_P(Freeing, TinyPutsDoNotKeepLargeOnes) {
  free_between_tiny_ones(slow() ? 8 : 200, 4 * kMiB);
}

TEST_P(Freeing, TinyPutsDoNotKeepSmallOnes) {
  free_between_tiny_ones(slow() ? 24 : 200, 200 * kKiB);
}

TEST_P(Freeing, LargePutsDoNotKeepEachOtherAndLaterOnesAreExact) {
  constexpr int kCount = 12;
  constexpr std::int64_t kSize = 700 * kKiB;
  const Part part = source_part("", {kSize / 4});
  put_in_turn(kCount, part);
  for (int i = 0; i < kCount; ++i) {
    if (i % 4 != 0) client.delete_key(big(i));
  }
  expect_no_more_than(kCount / 4 * kSize);
  volume.put(source_part(big(1), {kSize / 4}, {}, 2));
  EXPECT_TRUE(holds({"", client.get(big(0))}, 1));
  EXPECT_TRUE(holds({"", client.get(big(1))}, 2));
}

TEST_P(Freeing, EmptyTensorsAndSnapshotsGoBack) {
  const Part part = source_part("w", {kMiB / 4});
  std::vector<TensorView> large;
  std::vector<TensorView> small;
  std::vector<Share> shares;
  for (int i = 0; i < 4; ++i) {
    large.push_back(volume.empty({3 * kMiB}, DType::UInt8));
    shares.push_back(volume.share(big(i), {part}, {.copy = true}));
    shares.back().publish(1);
    small.push_back(volume.empty({100}, DType::UInt8));
  }
  large.resize(1);
  shares.clear();
  expect_no_more_than(3 * kMiB);
}

TEST_P(Freeing, SlabsLeaveMostDescriptorsToTheProgram) {
  if (slow()) GTEST_SKIP() << "it does not depend on the transport, and pinning so much is slow";
  const rlimit few{256, files.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_NOFILE, &few), 0);
  const std::int64_t before = count_own("fd");
  std::vector<TensorView> large;
  std::vector<TensorView> small;
  for (int i = 0; i < 500; ++i) {
    large.push_back(volume.empty({300 * kKiB}, DType::UInt8));
    small.push_back(volume.empty({100}, DType::UInt8));
  }
  EXPECT_LE(count_own("fd") - before, 80);
  large.clear();
  expect_no_more_than(0);
}

}  // namespace
}  // namespace shardwire::test
