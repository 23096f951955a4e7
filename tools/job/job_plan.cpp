#include "tools/job/job_plan.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>

#include "core/checked.hpp"
#include "core/random.hpp"
#include "core/tensor/tensor.hpp"
#include "datapath/cost_model.hpp"
#include "datapath/reports.hpp"
#include "datapath/transports.hpp"
#include "tools/cli/signals.hpp"

namespace shardwire::tools::job {
namespace {

layout::Shard dense_shard(const layout::Selection& selection, DType dtype) {
  const auto unit = static_cast<std::int64_t>(element_size(dtype));
  return {selection, 0, dense_strides(layout::local_shape(selection), unit)};
}

/// The sets of trainers that hold the same of every tensor.
class EqualTrainers {
 public:
  explicit EqualTrainers(const Sharding& trainers)
      : sets_(trainers.replica_sets()), places_(trainers.world_size()) {
    for (std::size_t set = 0; set < sets_.size(); ++set) {
      for (std::size_t i = 0; i < sets_[set].size(); ++i) places_[sets_[set][i]] = {set, i};
    }
  }

  /// Rotates each set by an amount that is random for each worker, as its own seed would.
  [[nodiscard]] std::int64_t stand_in(std::int64_t trainer, std::int64_t worker) const {
    const auto [set, place] = places_[trainer];
    const std::size_t size = sets_[set].size();
    return sets_[set][(place + (mix_bits(mix_bits(worker) + set) % size)) % size];
  }

 private:
  std::vector<Ranks> sets_;
  std::vector<std::pair<std::size_t, std::size_t>> places_;
};

}  // namespace

/// Gathers one worker's copies.
class JobPlan::Reader {
 public:
  explicit Reader(std::uint64_t seed) : planner_(seed) {}

  /// Plans the group in as many chunks as it has replicas, for the planner to spread.
  void read(const Group& group, const layout::Selection& wanted) {
    const Holders& holders = *group.holders;
    std::vector<layout::Source> sources;
    for (const std::size_t near : holders.index.near(wanted)) {
      sources.push_back({.shard = &holders.shards[near], .owner = holders.ranks[near]});
    }
    const TensorSpec& tensor = group.tensor;
    const auto unit = static_cast<std::int64_t>(element_size(tensor.dtype));
    const layout::Shard destination = dense_shard(wanted, tensor.dtype);
    std::int64_t left = group.count;
    for (std::int64_t chunks = std::min(left, holders.replicas); chunks > 0; --chunks) {
      throw_if_stop_requested();
      const std::int64_t tensors = divide_up(left, chunks);
      left -= tensors;
      for (auto& [source, copy] :
           planner_.plan(tensor.shape, unit, destination, sources, wanted, {}, tensors)) {
        const auto trainer = static_cast<std::int64_t>(sources[source].owner);
        copies_[trainer].push_back({std::move(copy), tensors});
      }
    }
  }

  std::map<std::int64_t, std::vector<datapath::RepeatedCopy>> take_copies() && {
    return std::move(copies_);
  }

 private:
  layout::Planner planner_;
  std::map<std::int64_t, std::vector<datapath::RepeatedCopy>> copies_;
};

JobPlan::JobPlan(Sharding from, Sharding to, std::string transport, Method method)
    : from_(std::move(from)),
      to_(std::move(to)),
      transport_(std::move(transport)),
      method_(method) {}

void JobPlan::add(const TensorSpec& tensor, std::int64_t count) {
  const Sharding::Rule held = from_.rule_for(tensor);
  const Sharding::Rule wanted = to_.rule_for(tensor);
  const HoldersKey key{tensor.dtype, tensor.shape, held};
  const auto [holders, is_new] = holders_.try_emplace(key);
  if (is_new) holders->second = find_holders(tensor, held);
  Group& group = groups_[{key, wanted}];
  if (group.count == 0) group = {tensor, wanted, &holders->second};
  group.count += count;
}

JobPlan::Holders JobPlan::find_holders(const TensorSpec& tensor, const Sharding::Rule& rule) const {
  throw_if_stop_requested();
  Holders holders;
  double replicas = 0;
  const auto elements = static_cast<double>(count_elements(tensor.shape));
  for (std::int64_t rank = 0, ranks = from_.world_size(); rank < ranks; ++rank) {
    const std::optional<layout::Selection> held = from_.held_by(rank, rule, tensor);
    if (!held) continue;
    replicas += static_cast<double>(layout::count_selected(*held)) / elements;
    holders.ranks.push_back(rank);
    holders.shards.push_back(dense_shard(*held, tensor.dtype));
  }
  holders.replicas = std::max<std::int64_t>(std::llround(replicas), 1);
  std::vector<const layout::Selection*> selections;
  selections.reserve(holders.shards.size());
  for (const layout::Shard& shard : holders.shards) selections.push_back(&shard.selection);
  if (!selections.empty()) holders.index = layout::ShardIndex(tensor.shape, selections);
  return holders;
}

std::map<std::int64_t, Traffic> JobPlan::read_by(std::int64_t worker, std::uint64_t seed) const {
  struct Need {
    const Group* group;
    layout::Selection wanted;
    std::int64_t chunk_bytes;
  };
  std::vector<Need> needs;
  for (const auto& [key, group] : groups_) {
    std::optional<layout::Selection> wanted = to_.held_by(worker, group.wanted, group.tensor);
    if (!wanted) continue;
    const std::int64_t bytes = count_bytes(layout::local_shape(*wanted), group.tensor.dtype);
    needs.push_back(
        {&group, std::move(*wanted), bytes * divide_up(group.count, group.holders->replicas)});
  }
  // The small chunks come last, to even out what the large ones leave.
  std::ranges::stable_sort(needs, std::greater(), &Need::chunk_bytes);
  Reader reader(seed);
  for (const Need& need : needs) reader.read(*need.group, need.wanted);

  const transport::LinkModel& link = *datapath::transport_named(transport_).model;
  std::map<std::int64_t, Traffic> reads;
  for (const auto& [trainer, copies] : std::move(reader).take_copies()) {
    Traffic& traffic = reads[trainer] = datapath::estimate_traffic(copies, link, method_);
    traffic.transport = transport_;
  }
  return reads;
}

JobTraffic JobPlan::read_by_all() const {
  // Workers with the same slices differ only in the seed that chooses among replicas. So a few of
  // them are planned, and the others repeat those plans.
  constexpr std::size_t kPlans = 64;
  const bool seeds_matter =
      std::ranges::any_of(holders_, [](const auto& entry) { return entry.second.replicas > 1; });
  const std::vector<Ranks> worker_sets = to_.replica_sets();
  const std::size_t seeds =
      seeds_matter ? std::max<std::size_t>(kPlans / worker_sets.size(), 1) : 1;

  const EqualTrainers equals(from_);
  const Traffic nothing{.transport = "none", .method = "none"};
  JobTraffic total{std::vector(from_.world_size(), nothing),
                   std::vector(to_.world_size(), nothing)};
  for (const Ranks& workers : worker_sets) {
    for (std::size_t first = 0; first < std::min(seeds, workers.size()); ++first) {
      const std::map<std::int64_t, Traffic> reads = read_by(workers[first], workers[first]);
      Traffic of_each = nothing;
      for (const auto& [trainer, traffic] : reads) datapath::accumulate(of_each, traffic);
      for (std::size_t i = first; i < workers.size(); i += seeds) {
        throw_if_stop_requested();
        total.workers[workers[i]] = of_each;
        for (const auto& [trainer, traffic] : reads) {
          datapath::accumulate(total.trainers[equals.stand_in(trainer, workers[i])], traffic);
        }
      }
    }
  }
  return total;
}

}  // namespace shardwire::tools::job
