// The registry, the volume and the clients share this process, so a leak in any of them shows.

#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <semaphore>
#include <thread>

#include "core/checked.hpp"
#include "core/immovable.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "tests/engine/cluster.hpp"
#include "tests/verbs/double/nic.hpp"

namespace shardwire::test {
namespace {

using Levels = std::map<std::string, std::int64_t>;

constexpr int kCycles = 10'000;
/// Enough to fill the registry's list of deleted keys, which is pruned from then on.
constexpr int kWarmUpCycles = 1'100;
/// That list is pruned at random, and misses a stretch of this length once in 7 million times.
constexpr int kWatchedCycles = 1'000;
/// Of 4 KiB each. Reading that many takes several jobs on every transport.
constexpr std::int64_t kLargeRows = 1'100;
/// Staging becomes resident as it is first used. This much is all used by one large read.
constexpr std::int64_t kStagingBytes = 2 * kMiB;

/// Never hands out an address twice, as malloc would, which hides what is kept by address.
class FreshMemory : Immovable {
 public:
  FreshMemory()
      : start_(::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (start_ == MAP_FAILED) fail_system("reserve addresses");
    ::madvise(start_, kBytes, MADV_NOHUGEPAGE);
  }
  ~FreshMemory() { ::munmap(start_, kBytes); }

  Part part(const std::string& key, const Shape& shape, const AnySlice& slice = {}) {
    const Shape local = local_shape(slice, shape);
    const std::int64_t size = round_up(count_bytes(local, DType::Int32), ::getpagesize());
    if (used_ + size > kBytes) fail(ErrorCode::LimitExceeded, "no fresh address is left");
    void* data = static_cast<std::byte*>(start_) + std::exchange(used_, used_ + size);
    const std::shared_ptr<void> pages(data,
                                      [size](void* at) { ::madvise(at, size, MADV_DONTNEED); });
    return {
        key, {.data = data, .dtype = DType::Int32, .shape = local, .owner = pages}, slice, shape};
  }

 private:
  static constexpr std::int64_t kBytes = 4 * kGiB;

  void* start_;
  std::int64_t used_ = 0;
};

std::int64_t heap_bytes() {
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
}

std::int64_t resident_bytes() {
  ::malloc_trim(0);
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * ::getpagesize();
}

std::int64_t count_mappings() {
  std::ifstream maps("/proc/self/maps");
  return std::count(std::istreambuf_iterator(maps), {}, '\n');
}

class Leaks : public ::testing::Test {
 public:
  Leaks() {
    for (const std::string transport : {"local", "tcp", "verbs"}) {
      for (const Method method : {Method::Direct, Method::Span, Method::Pack}) {
        const TransportOptions options{.transports = {transport}, .staging_bytes = kStagingBytes};
        readers_.emplace_back(transport, Client(registry_.address(), {options, method}));
      }
    }
  }

  /// Pools of threads and of staging grow to the most that was ever needed at once.
  void stretch_pools() {
    const Shape shape = {kLargeRows, 1024};
    volume_.put(memory_.part("large", shape));
    for (auto& [transport, client] : readers_) {
      std::vector<Handle<Report>> reads;
      while (reads.size() < 3) {
        reads.push_back(client.get_async(destination("large", shape), {.verify = true}));
      }
      for (Handle<Report>& read : reads) read.wait();
    }
    deleter_.delete_key("large");
  }

  /// The lowest of each level over some more cycles, since what is in passing only adds to it.
  Levels watch() {
    std::int64_t heap = INT64_MAX;
    Levels lowest = levels();
    for (int i = 1; i <= kWatchedCycles; ++i) {
      cycle();
      heap = std::min(heap, heap_bytes());
      if (i % 50 != 0) continue;
      for (const auto& [name, level] : levels()) lowest[name] = std::min(lowest[name], level);
    }
    lowest["heap bytes"] = heap;
    return lowest;
  }

  void cycle() {
    const std::string key = fmt::format("step{:06}/weight", ++cycles_);
    const bool large = one_in(100);
    const Shape shape = large ? Shape{kLargeRows, 1024} : Shape{8, 32};
    const Part source = memory_.part(key, shape);
    const Part out = destination(key, shape);
    auto& [transport, client] = readers_.at(random_() % readers_.size());

    if (!large) fill(source, cycles_);
    volume_.put(source, {.copy = one_in(2)});
    if (large || one_in(10)) {
      cancel_once_bytes_have_landed(client, out);
    } else if (one_in(10)) {
      cancel_at_any_time(client, out);
    } else {
      EXPECT_EQ(client.get(out, {.verify = one_in(10)}).transport, transport);
      EXPECT_TRUE(holds(out, cycles_));
    }
    EXPECT_TRUE(deleter_.delete_key(key));
  }

  struct Cancels {
    int before_any_byte = 0;
    int between_bytes = 0;
    int after_the_last_byte = 0;  ///< While the lease was being checked.
  } cancels;

 private:
  bool one_in(unsigned count) { return random_() % count == 0; }

  Part destination(const std::string& key, const Shape& shape) {
    return memory_.part(key, shape, Slice{{0, 8}, {shape[0], shape[1] - 8}});
  }

  Levels levels() const {
    const nic::Census census = nic::census();
    const Counters volume = volume_.counters();
    return {{"resident bytes", resident_bytes()},
            {"mappings", count_mappings()},
            {"descriptors", count_own("fd")},
            {"threads", count_own("task")},
            {"published regions", volume.at("regions_published")},
            {"volume memory bytes", volume.at("volume_memory_bytes")},
            {"NIC registrations", std::ssize(census.registrations)},
            {"NIC objects", census.objects}};
  }

  /// None if the read got through, and otherwise whether it had touched its destination.
  static std::optional<bool> cancel(Handle<Report>& read) {
    read.cancel();
    try {
      read.wait();
      return std::nullopt;
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::Cancelled) << error.what();
      return error.partial();
    }
  }

  void cancel_at_any_time(Client& client, const Part& out) {
    auto read = client.get_async(out);
    static_cast<void>(read.done(std::chrono::microseconds(random_() % 100)));
    if (cancel(read) == false) ++cancels.before_any_byte;
  }

  void cancel_once_bytes_have_landed(Client& client, const Part& out) {
    std::binary_semaphore landed(0);
    std::binary_semaphore cancelling(0);
    std::optional<bool> bytes_were_left;
    const auto pause = [&](std::uint64_t done, std::uint64_t total) {
      if (bytes_were_left) return;
      bytes_were_left = done < total;
      landed.release();
      cancelling.acquire();
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    };
    auto read = client.get_async(out, {.progress = pause});
    EXPECT_TRUE(landed.try_acquire_for(std::chrono::minutes(1)));
    cancelling.release();
    if (cancel(read)) ++(*bytes_were_left ? cancels.between_bytes : cancels.after_the_last_byte);
  }

  FreshMemory memory_;
  std::minstd_rand random_{1};
  int cycles_ = 0;
  Registry registry_;
  Volume volume_{registry_.address(),
                 {{.transports = {"local", "verbs", "tcp"}, .staging_bytes = kStagingBytes}}};
  std::vector<std::pair<std::string, Client>> readers_;  ///< With the transport of each.
  /// Only one, since each remembers what it has deleted until it prunes the list itself.
  Client deleter_{registry_.address()};
};

TEST_F(Leaks, LevelsAreFlatAfterTenThousandCycles) {
  ASSERT_NE(std::getenv("GLIBC_TUNABLES"), nullptr) << "run this through ctest, which sets it";
  stretch_pools();
  for (int i = 0; i < kWarmUpCycles && !HasFailure(); ++i) cycle();
  const Levels before = watch();
  cancels = {};
  for (int i = kWatchedCycles; i < kCycles && !HasFailure(); ++i) cycle();
  const Levels after = watch();

  // A pool starts one more thread if work comes just before the last has reported itself idle.
  constexpr int kLateThreads = 4;
  // Both ends of a connection count, and tcp dials more of them when its first is busy.
  constexpr int kLateConnections = 4;
  Levels slack = {{"heap bytes", 2 * kCycles},
                  {"resident bytes", 1 * kMiB},
                  {"descriptors", 2 * kLateConnections},
                  {"threads", kLateThreads},
                  {"mappings", 2 * kLateThreads}};
  for (const auto& [name, level] : after) {
    EXPECT_LE(level, before.at(name) + slack[name]) << name << " grew from " << before.at(name);
    fmt::print("{:>20} {:>10} {:>+8}\n", name, before.at(name), level - before.at(name));
  }
  fmt::print("Cancelled: {} before any byte, {} between bytes, {} after the last\n",
             cancels.before_any_byte, cancels.between_bytes, cancels.after_the_last_byte);
  EXPECT_GE(cancels.before_any_byte, 50);
  EXPECT_GE(cancels.between_bytes, 50);
  EXPECT_EQ(nic::census().violations, std::vector<std::string>{});
}

}  // namespace
}  // namespace shardwire::test
