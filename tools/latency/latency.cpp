#include "tools/latency/latency.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "core/bytes.hpp"
#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/mapping.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "tools/cli/machine.hpp"
#include "tools/latency/floors.hpp"
#include "tools/latency/owner.hpp"
#include "tools/synthetic/cluster.hpp"

namespace shardwire::tools::latency {
namespace {

constexpr Seconds kSpin{1e-3};
/// Unless --iterations is given, a case ends after this long or this many posts.
constexpr Seconds kCaseTime{0.15};
constexpr std::int64_t kMostPosts = 5000;
constexpr std::int64_t kFewestPosts = 5;

std::vector<Case> cases_of(const bench::BenchCommand& command) {
  const std::vector<std::int64_t> sizes =
      command.sizes.empty() ? std::vector{4 * kKiB, 64 * kKiB, kMiB} : command.sizes;
  std::vector<Case> cases = {{.block_bytes = sizes.front(), .notifies = false}};
  const auto add = [&](std::int64_t blocks, std::int64_t bytes) {
    for (const bool writes : {false, true}) cases.push_back({writes, blocks, bytes});
  };
  for (const std::int64_t size : sizes) add(1, size);
  if (!command.sizes.empty()) return cases;
  for (const std::int64_t blocks : {64, 1024}) add(blocks, 32 * kKiB);
  return cases;
}

/// `prepare` is not timed.
template <class Prepare, class Step>
std::vector<Seconds> time_each(const bench::BenchCommand& command, const Prepare& prepare,
                               const Step& step) {
  std::vector<Seconds> times;
  const Deadline never(Seconds::max());
  const Deadline enough(kCaseTime);
  const auto wants_more = [&](std::int64_t done) {
    if (command.iterations) return done < *command.iterations;
    return done < kFewestPosts || (done < kMostPosts && !enough.expired());
  };
  for (bool warm = false; wants_more(std::ssize(times)); warm = true) {
    never.check({});
    prepare();
    const auto start = Clock::now();
    step();
    if (warm) times.emplace_back(Clock::now() - start);
  }
  return times;
}

Percentiles percentiles_of(std::vector<Seconds> times) {
  std::ranges::sort(times);
  return {times[times.size() / 2], times[times.size() * 99 / 100]};
}

/// A queue to an owner. Lists of blocks are drawn from all of both regions.
class Poster {
 public:
  Poster(const EndpointOptions& options, const EndpointOptions& owners, std::int64_t bytes)
      : owner_(owners, bytes),
        memory_(Mapping::anonymous(bytes)),
        endpoint_(options),
        queue_(endpoint_.prepare_queue({endpoint_.register_memory(memory_->data(), bytes)},
                                       {endpoint_.import_region(owner_.descriptor())})) {
    std::memset(memory_->data(), 2, bytes);
  }

  Result time(const bench::BenchCommand& command, const Case& of) {
    for (auto* offsets : {&local_, &remote_}) {
      offsets->resize(of.blocks == 1 ? 1 : memory_->size() / of.block_bytes);
      std::ranges::generate(*offsets, [&, next = 0]() mutable { return next++ * of.block_bytes; });
    }
    const Blocks blocks{std::span(local_).first(of.blocks), std::span(remote_).first(of.blocks),
                        std::span(&of.block_bytes, 1)};
    const auto times =
        time_each(command, [&] { draw(of.blocks); }, [&] { post(blocks, of.writes, of.notifies); });
    verify(blocks, of);
    return {of, false, queue_.transport(), times.size(), percentiles_of(times)};
  }

 private:
  void draw(std::size_t blocks) {
    for (auto* offsets : {&local_, &remote_}) {
      for (std::size_t i = 0; i < blocks; ++i) {
        std::swap((*offsets)[i], (*offsets)[i + (random_() % (offsets->size() - i))]);
      }
    }
  }

  void post(const Blocks& blocks, bool writes, bool notifies) {
    std::optional<std::string_view> notify;
    if (notifies) notify = "request-0001";
    writes ? queue_.write(blocks, notify) : queue_.read(blocks, notify);
    queue_.wait();
  }

  /// Writes new bytes to the blocks, and reads them back.
  void verify(const Blocks& blocks, const Case& of) {
    Bytes sent(of.block_bytes);
    fill_random(sent);
    const auto make_block = [&](std::int64_t offset) {
      std::memcpy(sent.data(), &offset, std::min(sizeof offset, sent.size()));
      return memory_->data() + offset;
    };
    for (const std::int64_t offset : blocks.local_offsets) {
      std::memcpy(make_block(offset), sent.data(), sent.size());
    }
    post(blocks, true, false);
    for (const std::int64_t offset : blocks.local_offsets) {
      std::memset(memory_->data() + offset, 0, sent.size());
    }
    post(blocks, false, false);
    for (const std::int64_t offset : blocks.local_offsets) {
      if (std::memcmp(make_block(offset), sent.data(), sent.size()) == 0) continue;
      fail(ErrorCode::VerifyFailed, "a block of {} came back changed", format_bytes(sent.size()));
    }
  }

  Owner owner_;
  std::shared_ptr<Mapping> memory_;
  Endpoint endpoint_;
  Queue queue_;
  std::minstd_rand random_{1};  // NOLINT(cert-msc*,bugprone-random-generator-seed)
  std::vector<std::int64_t> local_;
  std::vector<std::int64_t> remote_;
};

std::string name_of(const Case& of) {
  return fmt::format("{} {}{}{}", of.writes ? "write" : "read",
                     of.blocks > 1 ? fmt::format("{} x ", of.blocks) : "",
                     format_bytes(of.block_bytes), of.notifies ? "" : ", no notification");
}

double gb_per_s(const Result& result) {
  return static_cast<double>(result.of.blocks * result.of.block_bytes) / result.time.p50.count() /
         1e9;
}

}  // namespace

std::vector<Result> measure(const bench::BenchCommand& command) {
  const std::vector<Case> cases = cases_of(command);
  std::int64_t bytes = 0;
  for (const Case& of : cases) {
    bytes = std::max(bytes, (of.blocks > 1 ? 2 : 1) * of.blocks * of.block_bytes);
  }
  check_memory_fits(checked_multiply(bytes, 5), "both regions and the floor's copies");
  std::vector<Result> results;
  for (const bool spins : {false, true}) {
    EndpointOptions options{.transport = command.transport, .spin = spins ? kSpin : Seconds(0)};
    options.transport.token = make_private_token();
    EndpointOptions owners = options;
    if (!command.volume_devices.empty()) owners.transport.devices = command.volume_devices;
    Poster poster(options, owners, bytes);
    for (const Case& of : cases) {
      Result& result = results.emplace_back(poster.time(command, of));
      result.spins = spins;
      if (!command.ceilings) continue;
      std::this_thread::sleep_for(2 * kSpin);  // Until the owner's thread sleeps.
      const auto floor = make_floor(result.transport, of.blocks * of.block_bytes, of.writes, spins);
      if (floor)
        result.floor = percentiles_of(time_each(command, [] {}, [&] { floor->exchange(); }));
    }
  }
  return results;
}

Record to_record(const Result& result) {
  Record record;
  record.add("case", name_of(result.of))
      .add("transport", result.transport)
      .add("spin", result.spins)
      .add("useful_bytes", result.of.blocks * result.of.block_bytes)
      .add("iterations", result.posts)
      .add("p50_seconds", result.time.p50.count())
      .add("p99_seconds", result.time.p99.count())
      .add("gb_per_s", gb_per_s(result));
  if (!result.floor)
    return record.add("floor_p50_seconds", nullptr).add("floor_p99_seconds", nullptr);
  return record.add("floor_p50_seconds", result.floor->p50.count())
      .add("floor_p99_seconds", result.floor->p99.count());
}

std::string describe(const std::vector<Result>& results) {
  const auto us = [](Seconds time) { return fmt::format("{:.1f}", time.count() * 1e6); };
  std::vector<std::vector<std::string>> rows = {
      {"case", "over", "waits by", "p50 us", "p99 us", "GB/s", "floor p50", "floor p99"}};
  for (const Result& result : results) {
    rows.push_back(
        {name_of(result.of), result.transport, result.spins ? "spinning" : "sleeping",
         us(result.time.p50), us(result.time.p99), fmt::format("{:.2f}", gb_per_s(result)),
         result.floor ? us(result.floor->p50) : "-", result.floor ? us(result.floor->p99) : "-"});
  }
  return format_table(rows, 3) +
         "\nfloor: two threads that exchange as many bytes by memcpy or a plain socket.\n";
}

}  // namespace shardwire::tools::latency
