#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "core/checked.hpp"
#include "core/text.hpp"
#include "tools/commands.hpp"
#include "tools/console.hpp"
#include "tools/pattern.hpp"
#include "tools/progress_bar.hpp"
#include "tools/record.hpp"
#include "tools/synthetic_cluster.hpp"

namespace shardwire::tools {
namespace {

constexpr std::int64_t kMaxVolumes = 256;

/// Every process is on this machine, and too much of either would take it down.
void check_fits_here(const Reshard& reshard) {
  const std::int64_t volumes = reshard.from.world_size();
  if (volumes > kMaxVolumes) {
    fail(ErrorCode::LimitExceeded, "bench starts at most {} volume processes, not {}", kMaxVolumes,
         volumes);
  }
  const Model one_tensor = uniform_model(reshard.shape, reshard.dtype, 1);
  std::int64_t needed = total_bytes(shard_model(one_tensor, reshard.to, reshard.rank));
  for (std::int64_t rank = 0; rank < volumes; ++rank) {
    needed = checked_add(needed, total_bytes(shard_model(one_tensor, reshard.from, rank)));
  }
  needed = checked_multiply(needed, reshard.tensors);
  const std::int64_t installed = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  if (needed > installed) {
    fail(ErrorCode::LimitExceeded, "the volumes and the reader need {}, and this machine has {}",
         format_bytes(needed), format_bytes(installed));
  }
}

struct Measurement {
  Report last;
  Seconds plan_time{};                  ///< Of the warm-up, which is the pull that plans.
  std::vector<Seconds> transfer_times;  ///< Sorted.

  [[nodiscard]] Seconds median_time() const {
    const std::size_t count = transfer_times.size();
    return (transfer_times[(count - 1) / 2] + transfer_times[count / 2]) / 2;
  }
  [[nodiscard]] double gb_per_s(Seconds time) const {
    return last.useful_bytes == 0 ? 0 : static_cast<double>(last.useful_bytes) / time.count() / 1e9;
  }
};

Measurement measure(Client& client, const std::vector<Part>& parts, std::int64_t iterations) {
  Subscription subscription = client.subscribe(kSyntheticModelName, parts);
  ProgressBar progress("pulling");
  const std::uint64_t pull_bytes = total_bytes(parts);
  Measurement measurement;
  for (std::int64_t pull = 0; pull <= iterations; ++pull) {
    // Between pulls, so that drawing is not timed.
    progress.update(pull * pull_bytes, (iterations + 1) * pull_bytes);
    // Otherwise the pull before would vouch for this one.
    for (const Part& part : parts) std::memset(part.tensor.data, 0, part.tensor.num_bytes());
    measurement.last = subscription.pull();
    verify_pattern(parts);
    if (pull == 0) {
      measurement.plan_time = measurement.last.plan_time;
    } else {
      measurement.transfer_times.push_back(measurement.last.transfer_time);
    }
  }
  std::ranges::sort(measurement.transfer_times);
  return measurement;
}

void summarise(const BenchCommand& command, const Measurement& result) {
  const Seconds median = result.median_time();
  if (command.json) {
    Record()
        .add_traffic(result.last)
        .add("gb_per_s", result.gb_per_s(median))
        .add("verified", true)
        .add("iterations", command.iterations)
        .add("whole_bytes", whole_bytes(command.reshard))
        .add("plan_seconds", result.plan_time.count())
        .add("transfer_seconds", median.count())
        .print();
    return;
  }
  const auto rate = [&](Seconds time) { return fmt::format("{:.3g} GB/s", result.gb_per_s(time)); };
  const std::vector<std::vector<std::string>> rows = {
      {"bandwidth",
       fmt::format("{} (median of {}; {} to {})", rate(median), command.iterations,
                   rate(result.transfer_times.back()), rate(result.transfer_times.front()))},
      {"transfer", format_time(median)},
      {"first plan", format_time(result.plan_time)},
      {"staging", format_bytes(result.last.staging_bytes)},
      {"verified", "every byte of every pull"}};
  print(fmt::format("{}\n\n{}\n{}", to_string(command.reshard), explain(result.last),
                    format_table(rows, 2)));
}

}  // namespace

void execute(const BenchCommand& command) {
  if (command.memory == SourceMemory::Cuda) {
    fail(ErrorCode::Unsupported, "this build cannot use GPU memory; use --memory volume or caller");
  }
  const Reshard& reshard = command.reshard;
  check_fits_here(reshard);
  const Model model = uniform_model(reshard.shape, reshard.dtype, reshard.tensors);

  TransportOptions volume_transport = command.transport;
  if (!command.volume_devices.empty()) volume_transport.devices = command.volume_devices;
  const SyntheticCluster cluster({.model = model,
                                  .layout = reshard.from,
                                  .transport = volume_transport,
                                  .in_volume_memory = command.memory == SourceMemory::Volume});

  std::vector<Part> parts = shard_model(model, reshard.to, reshard.rank);
  allocate_parts(parts);
  Client client = cluster.connect({command.transport, reshard.method});
  summarise(command, measure(client, parts, command.iterations));
}

}  // namespace shardwire::tools
