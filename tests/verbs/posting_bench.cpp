// posting_bench [JOBS]: what a work request costs the CPU, against 1 to 8 devices that do nothing.
// It counts all threads and the wake-ups between them, and fails if requests allocate.
#ifdef __x86_64__
#include <x86intrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <ctime>
#include <map>
#include <memory>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "core/concurrency/mailbox.hpp"
#include "core/concurrency/thread.hpp"
#include "core/immovable.hpp"
#include "core/limits.hpp"
#include "tests/verbs/double/nic.hpp"
#include "tests/verbs/rig.hpp"
#include "verbs/verbs.hpp"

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
constexpr int kNics = 8;

/// Of the time-stamp counter. Zero where there is none.
std::uint64_t ticks() {
#ifdef __x86_64__
  return __rdtsc();
#else
  return 0;
#endif
}

double cpu_seconds(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + (static_cast<double>(time.tv_nsec) / 1e9);
}

/// For each request.
struct Cost {
  double cpu_seconds = 0;
  double caller_seconds = 0;  ///< The part of `cpu_seconds` that more pollers cannot share.
  double seconds = 0;
  double cycles = 0;
  double allocations = 0;
};

/// One reader, and an owner behind each of its NICs.
class NullNics : Immovable {
 public:
  NullNics() : rig_(install()), target_(rig_.destination(2 * kJobBytes)) {
    for (int nic = 0; nic < kNics; ++nic) {
      rig_.owner = verbs::make_transport({fmt::format("owner_{}", nic)});
      rig_.connect();
      owners_.push_back({rig_.owner, rig_.owner_state, rig_.channel, rig_.publish(2 * kJobBytes)});
    }
    nic::behave({.pace = nic::Pace::Null});
  }
  ~NullNics() { nic::behave({}); }

  /// As in a transfer, this thread keeps a window of jobs in progress with each owner.
  Cost measure(int nics, const StridedCopy& copy, int jobs) const {
    const std::uint64_t allocations_before = allocations;
    const std::uint64_t ticks_before = ticks();
    const double cpu_before = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID);
    const double caller_before = cpu_seconds(CLOCK_THREAD_CPUTIME_ID);
    const auto start = Clock::now();
    const int window = owners_.front().source.remote->model().window;
    int started = 0;
    for (; started < std::min(jobs, nics * window); ++started) read(started % nics, copy);
    double requests = 0;
    for (int ended = 0; ended < jobs; ++ended) {
      const auto [nic, outcome] = ended_->pop_uninterruptibly();
      if (outcome.error) throw Error(*outcome.error);
      requests += static_cast<double>(outcome.operations);
      if (started++ < jobs) read(nic, copy);
    }
    const double seconds = Seconds(Clock::now() - start).count();
    const double cpu = cpu_seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu_before;
    return {.cpu_seconds = cpu / requests,
            .caller_seconds = (cpu_seconds(CLOCK_THREAD_CPUTIME_ID) - caller_before) / requests,
            .seconds = seconds / requests,
            .cycles = static_cast<double>(ticks() - ticks_before) / seconds * cpu / requests,
            .allocations = static_cast<double>(allocations - allocations_before) / requests};
  }

 private:
  using Ended = Mailbox<std::pair<int, transport::Outcome>>;

  struct Owner {
    std::shared_ptr<transport::Transport> transport;
    std::shared_ptr<void> state;
    std::shared_ptr<transport::Channel> channel;
    Source source;
  };

  /// A network for each NIC, and one queue pair, so that none is opened while the clock runs.
  static Cable install() {
    std::vector<nic::DeviceSpec> devices;
    Cable cable{.owner = {"owner_0"}};
    for (int nic = 0; nic < kNics; ++nic) {
      devices.push_back(nic::roce_device(fmt::format("reader_{}", nic), 1, nic));
      devices.push_back(nic::roce_device(fmt::format("owner_{}", nic), 2, nic));
      cable.reader.push_back(fmt::format("reader_{}:qps=1", nic));
    }
    nic::install(devices);
    return cable;
  }

  void read(int nic, const StridedCopy& copy) const {
    const Owner& owner = owners_[nic];
    owner.channel->read(
        {.segments = {{owner.source.remote.get(), target_.registration.get(), copy}},
         .done = [ended = ended_, nic](transport::Outcome outcome) {
           ended->push({nic, std::move(outcome)});
         }});
  }

  Rig rig_;
  Buffer target_;
  std::vector<Owner> owners_;
  std::shared_ptr<Ended> ended_ = std::make_shared<Ended>();
};

int run(int jobs) {
  const NullNics host;
  const StridedCopy plain = every_other_run(kJobBytes / kRequestBytes, kRequestBytes);
  const StridedCopy scattered{
      .run_length = kKiB,
      .loops = {{kJobBytes / kRequestBytes, 2 * kRequestBytes, 2 * kRequestBytes},
                {16, kKiB, 2 * kKiB}}};

  const double budget = kRequestBytes / kLinkBytesPerSecond;
  fmt::print(
      "16 KiB READs against null devices, on {} processors, median of {}.\n"
      "At 400 Gb/s one must end every {:.0f} ns, and on {} such NICs every {:.0f} ns.\n",
      usable_processors(), kRounds, budget * 1e9, kNics, budget / kNics * 1e9);
  fmt::print(
      "entries  NICs  cycles  CPU ns  caller ns  wall ns   Gb/s  cores needed  allocations\n");
  bool allocates = false;
  for (const auto& [entries, copy] : {std::pair(1, plain), std::pair(16, scattered)}) {
    std::map<int, std::vector<Cost>> by_nics;
    for (int round = 0; round < kRounds; ++round) {
      for (int nics = 1; nics <= kNics; nics *= 2) {
        by_nics[nics].push_back(host.measure(nics, copy, jobs));
      }
    }
    for (auto& [nics, rounds] : by_nics) {
      std::ranges::sort(rounds, {}, &Cost::cpu_seconds);
      const Cost& cost = rounds[kRounds / 2];
      fmt::print(
          "{:>7}  {:>4}  {:>6.0f}  {:>6.1f}  {:>9.1f}  {:>7.1f}  {:>5.0f}  {:>12.2f}  {:>11.3f}\n",
          entries, nics, cost.cycles, cost.cpu_seconds * 1e9, cost.caller_seconds * 1e9,
          cost.seconds * 1e9, 8 * kRequestBytes / cost.seconds / 1e9,
          nics * cost.cpu_seconds / budget, cost.allocations);
      // A job allocates a few times, and has 256 requests.
      allocates = allocates || cost.allocations > 0.1;
    }
  }
  return allocates ? EXIT_FAILURE : EXIT_SUCCESS;
}

}  // namespace
}  // namespace shardwire::test

int main(int argc, char** argv) try {
  return shardwire::test::run(argc > 1 ? std::max(1, std::stoi(argv[1])) : 10000);
} catch (const std::exception& error) {
  fmt::print(stderr, "posting_bench: {}\n", error.what());
  return EXIT_FAILURE;
}
