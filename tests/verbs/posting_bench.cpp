// posting_bench [JOBS]: what a work request costs the CPU, against a device that does nothing.
// It counts both threads and the wake-ups between them, and fails if requests allocate.
#ifdef __x86_64__
#include <x86intrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <ctime>
#include <deque>
#include <new>
#include <string>

#include <fmt/core.h>

#include "core/limits.hpp"
#include "tests/verbs/double/nic.hpp"
#include "tests/verbs/rig.hpp"

namespace {

std::atomic<std::uint64_t> allocations = 0;

}  // namespace

// NOLINTBEGIN(cppcoreguidelines-no-malloc): these are the allocator.
// Inlined, these would look mismatched to GCC.
[[gnu::noinline]] void* operator new(std::size_t size) {
  allocations.fetch_add(1, std::memory_order_relaxed);
  if (void* block = std::malloc(size)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* block) noexcept {
  std::free(block);
}
[[gnu::noinline]] void operator delete(void* block, std::size_t /*size*/) noexcept {
  std::free(block);
}
// NOLINTEND(cppcoreguidelines-no-malloc)

namespace shardwire::test {
namespace {

constexpr std::int64_t kRequestBytes = 16 * kKiB;
constexpr double kLinkBytesPerSecond = 400e9 / 8;
constexpr std::int64_t kJobBytes = transport::kVerbsLink.job_bytes;
constexpr int kRounds = 5;

/// Of the time-stamp counter. Zero where there is none.
std::uint64_t ticks() {
#ifdef __x86_64__
  return __rdtsc();
#else
  return 0;
#endif
}

struct Cost {
  double cpu_seconds = 0;
  double seconds = 0;
  double cycles = 0;
  double allocations = 0;
};

/// For each request, with as many jobs in progress as a transfer keeps.
Cost measure(const Rig& rig, const Source& source, const Buffer& target, const StridedCopy& copy,
             int jobs) {
  const std::uint64_t allocations_before = allocations;
  const std::uint64_t ticks_before = ticks();
  const std::clock_t cpu_before = std::clock();
  const auto start = Clock::now();
  double requests = 0;
  std::deque<Read> reads;
  while (jobs > 0 || !reads.empty()) {
    for (; jobs > 0 && std::ssize(reads) < source.remote->model().window; --jobs) {
      reads.push_back(rig.start(source, target, {copy}));
    }
    const transport::Outcome outcome = reads.front().outcome.get();
    if (outcome.error) throw Error(*outcome.error);
    requests += static_cast<double>(outcome.operations);
    reads.pop_front();
  }
  const double seconds = Seconds(Clock::now() - start).count();
  const double cpu = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC;
  return {.cpu_seconds = cpu / requests,
          .seconds = seconds / requests,
          .cycles = static_cast<double>(ticks() - ticks_before) / seconds * cpu / requests,
          .allocations = static_cast<double>(allocations - allocations_before) / requests};
}

int run(int jobs) {
  const Rig rig = connected_rig({});
  const Source source = rig.publish(2 * kJobBytes);
  const Buffer target = rig.destination(2 * kJobBytes);
  nic::behave({.pace = nic::Pace::Null});
  const StridedCopy plain = every_other_run(kJobBytes / kRequestBytes, kRequestBytes);
  const StridedCopy scattered{
      .run_length = kKiB,
      .loops = {{kJobBytes / kRequestBytes, 2 * kRequestBytes, 2 * kRequestBytes},
                {16, kKiB, 2 * kKiB}}};

  const double budget = kRequestBytes / kLinkBytesPerSecond;
  fmt::print(
      "16 KiB READs against a null device, median of {}. At 400 Gb/s each may take {:.0f} ns.\n",
      kRounds, budget * 1e9);
  fmt::print("entries  cycles  CPU ns  wall ns  allocations  verdict\n");
  bool allocates = false;
  for (const auto& [entries, copy] : {std::pair(1, plain), std::pair(16, scattered)}) {
    std::vector<Cost> rounds(kRounds);
    for (Cost& round : rounds) round = measure(rig, source, target, copy, jobs);
    std::ranges::sort(rounds, {}, &Cost::cpu_seconds);
    const Cost& cost = rounds[kRounds / 2];
    const double headroom = budget / std::max(cost.cpu_seconds, cost.seconds);
    fmt::print("{:>7}  {:>6.0f}  {:>6.1f}  {:>7.1f}  {:>11.3f}  {} ({:.1f}x the rate needed)\n",
               entries, cost.cycles, cost.cpu_seconds * 1e9, cost.seconds * 1e9, cost.allocations,
               headroom >= 1 ? "keeps up" : "limits the NIC", headroom);
    // A job allocates a few times, and has 256 requests.
    allocates = allocates || cost.allocations > 0.1;
  }
  return allocates ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace
}  // namespace shardwire::test

int main(int count, char** arguments) try {
  return shardwire::test::run(count > 1 ? std::max(1, std::stoi(arguments[1])) : 20000);
} catch (const std::exception& error) {
  fmt::print(stderr, "posting_bench: {}\n", error.what());
  return EXIT_FAILURE;
}
