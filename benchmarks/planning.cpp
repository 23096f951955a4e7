// How the cost of planning and of a replay grows with the model. Prints one JSON object.
#include <cstdio>
#include <string>
#include <vector>

#include "benchmarks/scale.hpp"
#include "core/fail.hpp"
#include "shardwire/shardwire.hpp"
#include "tools/bench/measure.hpp"
#include "tools/cli/record.hpp"
#include "tools/synthetic/pattern.hpp"

namespace shardwire::tools {
namespace {

/// Volumes that hold tensors by rows, and a reader of half of their columns, in this process.
class Workload {
 public:
  Workload(std::int64_t volumes, std::int64_t tensors, std::int64_t rows)
      : model_(uniform_model({rows, 16}, DType::BFloat16, tensors)),
        wanted_(shard_model(model_, layout::MeshLayout::parse("2:S(1)"), 0)) {
    const auto held = layout::MeshLayout::parse(fmt::format("{}:S(0)", volumes));
    for (std::int64_t rank = 0; rank < volumes; ++rank) {
      Volume& volume =
          volumes_.emplace_back(registry_.address(), VolumeOptions{.transport = transport_});
      share(volume, "model", shard_model(model_, held, rank),
            {.rank = rank, .world_size = volumes});
      share(volume, "first", shard_model({model_.front()}, held, rank),
            {.rank = rank, .world_size = volumes});
    }
    allocate_parts(wanted_);
  }

  /// A new client subscribes and pulls. Connecting would flatter a ratio, so that comes before.
  void plan_once() {
    Client client(registry_.address(), {.transport = transport_});
    client.subscribe("first", {wanted_.front()}).pull();
    clear_parts(wanted_);
    const std::int64_t heap_before = heap_bytes();
    const auto start = Clock::now();
    Subscription subscription = client.subscribe("model", wanted_);
    const Report report = subscription.pull();
    plan_times_.emplace_back(Clock::now() - start - report.transfer_seconds);
    plan_bytes_ = std::min(plan_bytes_, heap_bytes() - heap_before);
    verify_pattern(wanted_);
  }

  [[nodiscard]] Record planned() const {
    return describe()
        .add("plan_seconds", bench::median(plan_times_).count())
        .add("plan_bytes", plan_bytes_);
  }

  /// Counts what all ends send, other than tensor data, to publish and pull a second version.
  Record replay() {
    Client client(registry_.address(), {.transport = transport_});
    Subscription subscription = client.subscribe("model", wanted_);
    subscription.pull();
    clear_parts(wanted_);
    const std::uint64_t before = count_messages(client);
    for (Share& share : shares_) share.publish(2);
    const Report report = subscription.pull({.min_version = 2});
    verify_pattern(wanted_);
    return describe()
        .add("messages", count_messages(client) - before)
        .add("pull_seconds", (report.plan_seconds + report.transfer_seconds).count());
  }

 private:
  void share(Volume& volume, const std::string& name, std::vector<Part> parts,
             const ShareOptions& options) {
    allocate_parts(parts, std::bind_front(&Volume::empty, volume));
    fill_with_pattern(parts);
    Share share = volume.share(name, std::move(parts), options);
    share.publish(1);
    (name == "model" ? shares_ : first_shares_).push_back(std::move(share));
  }

  [[nodiscard]] std::uint64_t count_messages(const Client& client) const {
    const auto sent = [](Counters counters) {
      return counters["control_messages"] + counters["registry_requests"];
    };
    std::uint64_t count = sent(client.counters());
    for (const Volume& volume : volumes_) count += sent(volume.counters());
    return count;
  }

  [[nodiscard]] Record describe() const {
    return Record()
        .add("volumes", volumes_.size())
        .add("tensors", model_.size())
        .add("shape", model_.front().shape);
  }

  TransportOptions transport_{.transports = {"local"}, .token = make_private_token()};
  Registry registry_{{.token = transport_.token}};
  Model model_;
  std::vector<Part> wanted_;
  std::vector<Volume> volumes_;
  std::vector<Share> shares_;
  std::vector<Share> first_shares_;
  std::vector<Seconds> plan_times_;
  std::int64_t plan_bytes_ = INT64_MAX;
};

Record measure_planning() {
  // As many as a large mixture of experts has.
  constexpr std::int64_t kTensors = 18867;
  constexpr std::int64_t kVolumes = 16;
  constexpr std::int64_t kRows = 4 * kVolumes;
  Workload whole(kVolumes, kTensors, kRows);
  Workload tenth(kVolumes, (kTensors + 5) / 10, kRows);
  Workload taller(kVolumes, (kTensors + 5) / 10, 10 * kRows);
  for (int round = 0; round < 5; ++round) {
    for (Workload* workload : {&whole, &taller, &tenth}) workload->plan_once();
  }
  return Record()
      .add("whole", whole.planned())
      .add("tenth", tenth.planned())
      .add("taller", taller.planned());
}

Record measure_replay() {
  return Record()
      .add("many", Workload(2, 10000, 16).replay())
      .add("few", Workload(2, 10, 16).replay());
}

Record measure(const std::vector<std::string>& words) {
  const std::string part = words.empty() ? "" : words.front();
  if (part == "planning") return measure_planning();
  if (part == "replay") return measure_replay();
  if (part == "run-size") return measure_run_size();
  if (part == "parts") return measure_parts();
  if (part == "trainers" && words.size() == 4) {
    return measure_trainers(words[1], words[2], std::stoll(words[3]));
  }
  invalid("give planning, replay, run-size, parts, or trainers TRANSPORT MEMORY COLUMNS");
}

}  // namespace
}  // namespace shardwire::tools

int main(int argc, char** argv) {
  try {
    shardwire::tools::measure({argv + 1, argv + argc}).print();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "planning_benchmark: %s\n", error.what());
    return 1;
  }
}
