#include "tools/bench/updates.hpp"

#include <array>
#include <deque>
#include <future>
#include <span>

#include "core/checked.hpp"
#include "core/concurrency/thread.hpp"
#include "core/limits.hpp"
#include "core/random.hpp"
#include "gpu/gather.hpp"
#include "layout/host_copy.hpp"
#include "layout/selection.hpp"
#include "tools/bench/fork_join_pool.hpp"
#include "tools/bench/measure.hpp"
#include "tools/cli/progress_bar.hpp"

namespace shardwire::tools::bench {
namespace {

struct Update {
  std::string_view name;
  std::uint64_t changed_percent = 2;
  bool copy = false;
  bool delta = false;
  bool stages = false;
  bool fp8 = false;
  bool repeats = false;       ///< The worker pulls each version twice, and the second is timed.
  bool stuck_worker = false;  ///< Another holds the first version throughout.
};

constexpr std::array kUpdates = {
    Update{.name = "in place"},
    Update{.name = "held version", .repeats = true},
    Update{.name = "snapshot", .copy = true},
    Update{.name = "snapshot, stuck worker", .copy = true, .stuck_worker = true},
    Update{.name = "delta 0%", .changed_percent = 0, .delta = true},
    Update{.name = "delta 2%", .delta = true},
    Update{.name = "delta 100%", .changed_percent = 100, .delta = true},
    Update{.name = "snapshot, delta 2%", .copy = true, .delta = true},
    Update{.name = "stage", .stages = true},
    Update{.name = "stage, delta 2%", .delta = true, .stages = true},
    Update{.name = "fp8", .fp8 = true},
    Update{.name = "fp8, delta 2%", .delta = true, .fp8 = true},
};

/// The first versions also plan, and touch new memory.
constexpr std::int64_t kWarmUps = 3;
constexpr std::int64_t kCopiedAtOnce = 2 * kMiB;

template <class Step>
Seconds time_of(const Step& step) {
  const auto start = Clock::now();
  step();
  return Clock::now() - start;
}

/// The one allocation that holds all of a rank's parts.
std::span<std::byte> memory_of(const std::vector<Part>& parts) {
  auto* last = static_cast<std::byte*>(parts.back().tensor.data);
  return {static_cast<std::byte*>(parts.front().tensor.data),
          last + parts.back().tensor.num_bytes()};
}

/// Gives that share of the elements other values. Replicas get the same, since their sizes are.
void change(std::span<std::uint16_t> values, std::uint64_t percent, std::uint64_t version) {
  constexpr std::uint16_t kSmallest = 0x3c00;
  constexpr std::uint16_t kKinds = 1024;
  if (percent == 0) return;
  const std::uint64_t gaps = (2 * 100 / percent) - 1;
  for (std::uint64_t i = 0; i < values.size();) {
    const std::uint64_t bits = mix_bits((version << 40U) + i);
    values[i] = kSmallest + ((values[i] + 1 + ((bits >> 32U) % (kKinds - 1))) % kKinds);
    i += 1 + (static_cast<std::uint32_t>(bits) % gaps);
  }
}

/// Blocks that straddle ranks need those to publish side by side, and these take turns.
bool shards_hold_whole_blocks(const Reshard& reshard) {
  const std::array block = BlockFP8{}.block;
  for (std::int64_t rank = 0; rank < reshard.from.world_size(); ++rank) {
    const auto held =
        layout::select(reshard.from.slice(rank, reshard.shape.size()), reshard.shape).intervals;
    for (std::size_t dim = 0; dim < block.size(); ++dim) {
      for (const layout::Interval& interval : held[held.size() - block.size() + dim]) {
        if (interval.start % block.at(dim) != 0) return false;
      }
    }
  }
  return true;
}

/// A worker's codes, and all scales.
std::vector<Part> in_fp8(std::vector<Part> parts, Shape scales) {
  const std::array block = BlockFP8{}.block;
  for (std::size_t dim = 0; dim < block.size(); ++dim) {
    std::int64_t& size = scales[scales.size() - block.size() + dim];
    size = divide_up(size, block.at(dim));
  }
  const std::size_t weights = parts.size();
  for (std::size_t i = 0; i < weights; ++i) {
    parts[i].tensor.dtype = DType::Float8E4M3;
    parts.push_back({parts[i].key + "_scale_inv", {.dtype = DType::Float32, .shape = scales}});
  }
  return parts;
}

/// It stops within a pull of the first version, and so keeps its leases.
class StuckWorker : Immovable {
 public:
  explicit StuckWorker(Subscription subscription)
      : pull_(subscription.pull_async({.read = {.progress = [this](auto, auto) {
                                         if (std::exchange(has_stopped_, true)) return;
                                         stopped_.set_value();
                                         resumed_.get_future().wait();
                                       }}})) {
    const std::future<void> stopped = stopped_.get_future();
    while (stopped.wait_for(Seconds(0.1)) != std::future_status::ready && !pull_.done()) {
    }
  }
  ~StuckWorker() { resume(); }

  void finish() {
    resume();
    pull_.wait();
  }

 private:
  void resume() {
    if (!std::exchange(has_resumed_, true)) resumed_.set_value();
  }

  bool has_stopped_ = false;
  bool has_resumed_ = false;
  std::promise<void> stopped_;
  std::promise<void> resumed_;
  Handle<Report> pull_;
};

class Job : Immovable {
 public:
  Job(const BenchCommand& command, const Reshard& reshard, const Update& update)
      : update_(update),
        reshard_(reshard),
        device_(device_for(command.memory, command.gpu)),
        transport_(command.transport) {
    transport_.token = token_;
    for (std::int64_t rank = 0; rank < reshard.from.world_size(); ++rank) {
      Volume& volume = volumes_.emplace_back(registry_.address(), VolumeOptions{transport_});
      std::vector<Part>& parts = shards_.emplace_back(shard_model(model_, reshard.from, rank));
      const bool in_volume = command.memory == SourceMemory::Volume;
      allocate_parts(parts, in_volume ? std::bind_front(&Volume::empty, volume) : Allocator{},
                     device_);
      values_.emplace_back(memory_of(parts).size() / sizeof(std::uint16_t));
      shares_.push_back(volume.share(
          kSyntheticModelName, parts,
          {.rank = rank,
           .world_size = reshard.from.world_size(),
           .copy = update.copy,
           .delta = update.delta,
           .quantize = update.fp8 ? std::optional(BlockFP8{.keys = {"*"}}) : std::nullopt}));
    }
  }

  UpdateResult run(std::int64_t iterations) {
    std::vector<Part> weights;
    std::vector<Part> expected;
    std::vector<Part> stuck_weights;
    Subscription policy = subscribe(weights);
    Subscription reference = subscribe(expected);
    train(1, 100);
    std::optional<StuckWorker> stuck;
    if (update_.stuck_worker) stuck.emplace(subscribe(stuck_weights));

    UpdateResult result{
        .update = std::string(update_.name),
        .worker_bytes = total_bytes(shard_model(model_, reshard_.to, reshard_.rank))};
    std::array<std::vector<Seconds>, 5> times;
    for (std::int64_t round = 0; round < kWarmUps + iterations; ++round) {
      const Seconds publish = train(round + 2, update_.changed_percent);
      if (update_.repeats) policy.pull();
      const Seconds fetch =
          time_of([&] { result.traffic = update_.stages ? policy.stage() : policy.pull(); });
      const Seconds pause = update_.stages ? time_of([&] { policy.commit(); }) : fetch;
      reference.pull({.whole = true});
      check_equal(weights, expected);
      Seconds shards_copy{};
      for (const std::vector<Part>& parts : shards_) shards_copy += time_copy(memory_of(parts));
      const std::array all = {publish, shards_copy, fetch, pause, time_copy(memory_of(weights))};
      for (std::size_t i = 0; round >= kWarmUps && i < all.size(); ++i)
        times.at(i).push_back(all.at(i));
    }
    if (stuck) stuck->finish();
    result.publish = median(times[0]);
    result.shards_copy = median(times[1]);
    result.fetch = median(times[2]);
    result.pause = median(times[3]);
    result.worker_copy = median(times[4]);
    return result;
  }

 private:
  Subscription subscribe(std::vector<Part>& parts) const {
    parts = shard_model(model_, reshard_.to, reshard_.rank);
    if (update_.fp8) parts = in_fp8(std::move(parts), reshard_.shape);
    allocate_parts(parts, {}, device_);
    return Client(registry_.address(), {transport_, reshard_.method})
        .subscribe(kSyntheticModelName, parts);
  }

  /// Returns the time of the publishes.
  Seconds train(std::uint64_t version, std::uint64_t percent) {
    for (std::size_t rank = 0; rank < shares_.size(); ++rank) {
      shares_[rank].retract();
      change(values_[rank], percent, version);
      copy(memory_of(shards_[rank]).data(), std::as_bytes(std::span(values_[rank])));
    }
    return time_of([&] {
      for (Share& share : shares_) share.publish(version);
    });
  }

  void copy(std::byte* to, std::span<const std::byte> from) {
    const std::int64_t size = std::ssize(from);
    if (device_.is_gpu()) {
      gpu::copy_bytes(device_, to, from.data(), size);
      return;
    }
    pool_.run(divide_up(size, kCopiedAtOnce), [&](std::size_t piece) {
      const auto at = static_cast<std::int64_t>(piece) * kCopiedAtOnce;
      layout::copy_on_host({at, at, std::min(kCopiedAtOnce, size - at)}, from.data(), to,
                           layout::Reuse::Later);
    });
  }

  Seconds time_copy(std::span<const std::byte> from) {
    if (spare_.data == nullptr || spare_.num_bytes() < std::ssize(from)) {
      spare_ = allocate_tensor({std::ssize(from)}, DType::UInt8, device_);
    }
    return time_of([&] { copy(static_cast<std::byte*>(spare_.data), from); });
  }

  void check_equal(const std::vector<Part>& weights, const std::vector<Part>& expected) const {
    const std::span memory = memory_of(weights);
    if (gpu::equal_anywhere({.run_length = std::ssize(memory)}, memory.data(),
                            memory_of(expected).data())) {
      return;
    }
    fail(ErrorCode::VerifyFailed, "{}: the weights differ from those of a whole read",
         update_.name);
  }

  const Update& update_;
  const Reshard& reshard_;
  Model model_ = uniform_model(reshard_.shape, reshard_.dtype, reshard_.tensors);
  Device device_;
  TransportOptions transport_;
  std::string token_ = make_private_token();
  Registry registry_{{.token = token_}};
  ForkJoinPool pool_{usable_processors()};
  std::deque<Volume> volumes_;
  std::vector<std::vector<Part>> shards_;
  std::vector<std::vector<std::uint16_t>> values_;  ///< The shards', on the host.
  std::vector<Share> shares_;
  TensorView spare_;
};

}  // namespace

std::vector<UpdateResult> measure_updates(const BenchCommand& command, const Case& chosen) {
  ProgressBar progress(chosen.name);
  std::vector<UpdateResult> results;
  for (const Update& update : kUpdates) {
    if (update.fp8 && !shards_hold_whole_blocks(chosen.reshard)) continue;
    const auto bytes = static_cast<std::uint64_t>(whole_bytes(chosen.reshard));
    progress.update(results.size() * bytes, kUpdates.size() * bytes);
    results.push_back(Job(command, chosen.reshard, update).run(chosen.iterations));
    results.back().case_name = chosen.name;
  }
  return results;
}

}  // namespace shardwire::tools::bench
