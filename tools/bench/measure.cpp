#include "tools/bench/measure.hpp"

#include <algorithm>
#include <latch>

#include "core/checked.hpp"
#include "core/concurrency/thread.hpp"
#include "datapath/reports.hpp"
#include "net/address.hpp"
#include "tools/bench/ceilings.hpp"
#include "tools/cli/machine.hpp"
#include "tools/cli/progress_bar.hpp"
#include "tools/cli/signals.hpp"
#include "tools/synthetic/pattern.hpp"

namespace shardwire::tools::bench {
namespace {

/// More threads than this fill no machine's memory channels any better.
constexpr unsigned kMostThreads = 64;

struct TimedPull {
  Report report;
  Clock::time_point called;
  Clock::time_point returned;
};

/// Clients that pull at the same time, each with its own connections, thread and destination.
class Readers {
 public:
  Readers(const BenchCommand& command, const Reshard& reshard, const std::string& registry,
          const std::string& token)
      : threads_(command.readers), pulls_(command.readers) {
    const Model model = uniform_model(reshard.shape, reshard.dtype, reshard.tensors);
    ClientOptions options{command.transport, reshard.method};
    options.transport.token = token;
    for (std::size_t reader = 0; reader < pulls_.size(); ++reader) {
      std::vector<Part>& parts = destinations_.emplace_back(
          shard_model(model, reshard.to, seen_by_reader(reshard, reader).rank));
      allocate_parts(parts, {}, device_for(command.memory, command.gpu));
      subscriptions_.push_back(
          clients_.emplace_back(registry, options).subscribe(kSyntheticModelName, parts));
    }
  }

  [[nodiscard]] const PartsByOwner& destinations() const { return destinations_; }

  const std::vector<TimedPull>& pull() {
    std::latch together(static_cast<std::ptrdiff_t>(pulls_.size()));
    threads_.run(pulls_.size(), [&](std::size_t reader) {
      const InterruptScope interruptible(stop_requested);
      together.arrive_and_wait();
      pulls_[reader].called = Clock::now();
      pulls_[reader].report = subscriptions_[reader].pull({.whole = true});
      pulls_[reader].returned = Clock::now();
    });
    return pulls_;
  }

  void for_parts(ForkJoinPool& pool, void (*action)(const std::vector<Part>&)) const {
    for (const std::vector<Part>& parts : destinations_) {
      pool.run(parts.size(), [&](std::size_t index) { action({parts[index]}); });
    }
  }

 private:
  ForkJoinPool threads_;
  PartsByOwner destinations_;
  std::vector<Client> clients_;
  std::vector<Subscription> subscriptions_;
  std::vector<TimedPull> pulls_;
};

void record_pulls(Result& result, const std::vector<TimedPull>& pulls) {
  const auto called = std::ranges::min(pulls, {}, &TimedPull::called).called;
  const auto returned = std::ranges::max(pulls, {}, &TimedPull::returned).returned;
  Seconds began = Seconds::max();
  Seconds ended{};
  result.traffic = {};
  for (const TimedPull& pull : pulls) {
    const Seconds start =
        pull.called - called + pull.report.wait_seconds + pull.report.plan_seconds;
    began = std::min(began, start);
    ended = std::max(ended, start + pull.report.transfer_seconds);
    datapath::accumulate(result.traffic, pull.report);
    result.traffic.plan_seconds = std::max(result.traffic.plan_seconds, pull.report.plan_seconds);
    result.traffic.sources.insert(result.traffic.sources.end(), pull.report.sources.begin(),
                                  pull.report.sources.end());
  }
  result.transfer_times.push_back(ended - began);
  result.pull_times.emplace_back(returned - called);
}

/// The baselines that compare with `transport`. For RDMA there is none, only the line rate.
std::vector<Baseline> baselines_for(const BenchCommand& command, const std::string& transport,
                                    const ClusterFacts& cluster, const PreparedCase& prepared) {
  // UCX does not say how it moves bytes, but on one host nothing beats a copy.
  const bool copies =
      transport == "local" || (transport == "ucx" && cluster.host == net::host_identity());
  if (!copies) return transport == "verbs" ? std::vector<Baseline>() : socket_baselines(prepared);
  if (command.memory == SourceMemory::Cuda) {
    const std::int64_t gpu = command.volume_gpu.value_or(command.gpu);
    return gpu_copy_baselines(prepared, device_for(command.memory, gpu));
  }
  if (command.memory == SourceMemory::Caller) return process_read_baselines(prepared);
  Volume volume(cluster.registry,
                {.transport = {.transports = {"local"}, .token = prepared.token}});
  return memory_copy_baselines(prepared, std::bind_front(&Volume::empty, volume));
}

}  // namespace

double Result::gb_per_s(Seconds time) const {
  if (traffic.useful_bytes == 0) return 0;
  return static_cast<double>(traffic.useful_bytes) / time.count() / 1e9;
}

Seconds median(std::vector<Seconds> times) {
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

Seconds percentile(std::vector<Seconds> times, std::int64_t percent) {
  std::ranges::sort(times);
  return times[std::max<std::int64_t>(divide_up(std::ssize(times) * percent, 100), 1) - 1];
}

Result measure(const BenchCommand& command, const Case& chosen, const ClusterFacts& volumes,
               const std::string& token) {
  Result result{.measured = chosen, .readers = command.readers};
  ProgressBar progress(chosen.name);
  ForkJoinPool pool(std::min(usable_processors(), kMostThreads));
  Readers readers(command, chosen.reshard, volumes.registry, token);
  // Clearing keeps old bytes from hiding a failed pass, and leaves the caches the same for each.
  const auto pull_and_verify = [&] {
    readers.for_parts(pool, clear_parts);
    record_pulls(result, readers.pull());
    readers.for_parts(pool, verify_pattern);
  };
  const auto time_baseline = [&](const Baseline& baseline) {
    readers.for_parts(pool, clear_parts);
    const auto start = Clock::now();
    baseline.move_bytes();
    return Seconds(Clock::now() - start);
  };

  pull_and_verify();
  for (const VolumeFacts& volume : volumes.volumes) {
    const Seconds time = std::chrono::nanoseconds(volume.register_nanoseconds);
    result.register_time = std::max(result.register_time, time);
  }
  result.plan_time = result.traffic.plan_seconds;
  result.first_transfer_time = result.transfer_times.front();
  result.transfer_times.clear();
  result.pull_times.clear();
  const auto bytes = static_cast<std::int64_t>(result.traffic.useful_bytes);
  result.fits_in_cache = command.memory != SourceMemory::Cuda && bytes <= cache_bytes();

  std::vector<Baseline> baselines;
  if (command.ceilings && bytes > 0) {
    const std::string& transport = result.traffic.transport;
    baselines =
        baselines_for(command, transport, volumes,
                      {chosen.reshard, readers.destinations(), volumes.volumes, token, pool});
    const auto rate = transport == "verbs" ? line_rate(command.transport.devices) : std::nullopt;
    if (rate) result.ceilings.push_back({"line rate", *rate});
  }
  for (const Baseline& baseline : baselines) {
    time_baseline(baseline);
    if (baseline.reshards) readers.for_parts(pool, verify_pattern);
  }

  std::vector<std::vector<Seconds>> baseline_times(baselines.size());
  for (std::int64_t done = 0; done < chosen.iterations; ++done) {
    progress.update(done * bytes, chosen.iterations * bytes);
    pull_and_verify();
    for (std::size_t i = 0; i < baselines.size(); ++i)
      baseline_times[i].push_back(time_baseline(baselines[i]));
  }
  for (std::size_t i = 0; i < baselines.size(); ++i) {
    result.ceilings.push_back({baselines[i].name, result.gb_per_s(median(baseline_times[i]))});
  }
  std::ranges::sort(result.ceilings, std::greater(), &Ceiling::gb_per_s);
  return result;
}

}  // namespace shardwire::tools::bench
