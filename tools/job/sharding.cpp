#include "tools/job/sharding.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "tools/checkpoint/packing.hpp"

namespace shardwire::tools::job {
namespace {

using layout::Interval;
using Intervals = std::vector<Interval>;

/// One of `size` ranks that divide something.
struct Member {
  std::int64_t rank = 0;
  std::int64_t size = 1;
};

/// Where a rank is in the dims that divide a tensor.
struct Position {
  Member fsdp;
  Member ep;
  Member tp;
};

Position position_of(std::int64_t rank, const Parallelism& job, bool of_experts) {
  rank %= job.stage_size();
  const auto next = [&rank](std::int64_t size) {
    return Member{std::exchange(rank, rank / size) % size, size};
  };
  Position position;
  position.tp = next(of_experts ? job.etp : job.tp);
  position.ep = next(of_experts ? job.ep : 1);
  position.fsdp = next(of_experts ? job.expert_fsdp() : job.fsdp);
  return position;
}

/// As in `torch.chunk`.
Interval chunk_of(std::int64_t length, Member member) {
  const std::int64_t size = divide_up(length, member.size);
  return {std::min(member.rank * size, length), std::min((member.rank + 1) * size, length)};
}

Interval scaled(Interval interval, std::int64_t factor) {
  return {interval.start * factor, interval.stop * factor};
}

/// The member's chunk of the indices that `held` lists.
Intervals keep_chunk(const Intervals& held, Member member) {
  const Interval wanted = chunk_of(layout::count_indices(held), member);
  Intervals kept;
  std::int64_t position = 0;
  for (const Interval& interval : held) {
    const std::int64_t start = std::max<std::int64_t>(wanted.start - position, 0);
    const std::int64_t stop = std::min(wanted.stop - position, interval.size());
    if (start < stop) kept.push_back({interval.start + start, interval.start + stop});
    position += interval.size();
  }
  return kept;
}

/// Query heads stay with their KV head, which neighbours share if ranks outnumber KV heads.
Interval heads_of(const Architecture& model, Member tp, bool kv) {
  if (tp.size <= model.kv_heads) {
    return scaled(chunk_of(model.kv_heads, tp), kv ? 1 : model.heads / model.kv_heads);
  }
  const std::int64_t kv_head = tp.rank / (tp.size / model.kv_heads);
  return kv ? Interval{kv_head, kv_head + 1} : chunk_of(model.heads, tp);
}

Intervals split_dim(const TensorSpec& tensor, Split split, const Architecture& model, Member tp) {
  const std::int64_t length = tensor.shape[split.dim];
  if (split.by == Split::By::Indices) return {chunk_of(length, tp)};
  if (split.by == Split::By::Halves) {
    const std::int64_t half = length / 2;
    const Interval gate = chunk_of(half, tp);
    if (gate.size() == half) return {{0, length}};
    return {gate, {half + gate.start, half + gate.stop}};
  }
  const bool kv = split.by == Split::By::KvHeads;
  const std::int64_t heads = kv ? model.kv_heads : model.heads;
  if (length % heads != 0) {
    invalid("'{}' has the shape {}, which does not fit the config's {} heads", tensor.name,
            format_shape(tensor.shape), heads);
  }
  return {scaled(heads_of(model, tp, kv), length / heads)};
}

void check_degrees(const Parallelism& job, const Architecture& model) {
  if (job.pp > 1 && job.pp > model.layers) {
    invalid("pp={} is more than the model's {} layers", job.pp, model.layers);
  }
  if (job.ep > 1 && (model.experts == 0 || model.experts % job.ep != 0)) {
    invalid("ep={} does not divide the model's {} experts", job.ep, model.experts);
  }
  if (job.tp > 1 && job.tp > model.kv_heads &&
      (job.tp % model.kv_heads != 0 || model.heads % job.tp != 0)) {
    invalid("tp={} ranks cannot share {} query heads and {} KV heads", job.tp, model.heads,
            model.kv_heads);
  }
}

std::optional<layout::Selection> select_part(std::int64_t rank, const Parallelism& job,
                                             const Architecture& model, const Sharding::Rule& rule,
                                             const TensorSpec& tensor) {
  const std::int64_t stage = rank / job.stage_size();
  if (stage != rule.stage && (!rule.in_last_stage_too || stage != job.pp - 1)) return std::nullopt;
  const auto [fsdp, ep, tp] = position_of(rank, job, rule.experts != Experts::None);
  if (rule.experts == Experts::One && ep.rank != rule.ep_rank) return std::nullopt;

  layout::Selection held = layout::select(Whole{}, tensor.shape);
  auto& dims = held.intervals;
  if (dims.empty()) return held;
  if (tp.size > 1 && rule.split.by != Split::By::Nothing) {
    dims[rule.split.dim] = split_dim(tensor, rule.split, model, tp);
  }
  std::size_t fsdp_dim = 0;
  if (rule.experts == Experts::Stack) {
    dims[0] = keep_chunk(dims[0], ep);
    // As torchtitan does, so that no rank is left without a share.
    if (fsdp.size * ep.size > tensor.shape[0]) fsdp_dim = 1;
  }
  dims[fsdp_dim] = keep_chunk(dims[fsdp_dim], fsdp);
  return held;
}

/// The rank's coordinates in the dims that divide any tensor.
Shape dividing_coordinates(std::int64_t rank, const Layout& layout) {
  if (const auto* job = std::get_if<Parallelism>(&layout)) {
    const Position dense = position_of(rank, *job, false);
    const Position experts = position_of(rank, *job, true);
    return {rank / job->stage_size(), dense.fsdp.rank, dense.tp.rank,
            experts.fsdp.rank,        experts.ep.rank, experts.tp.rank};
  }
  const auto& mesh = std::get<layout::MeshLayout>(layout);
  Shape coordinates = mesh.slice(rank, 0).coordinate;
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    if (mesh.placements[axis].kind == Placement::Kind::Replicate) coordinates[axis] = 0;
  }
  return coordinates;
}

}  // namespace

Sharding::Sharding(Layout layout, const Architecture& model)
    : layout_(std::move(layout)), model_(model) {
  if (const auto* job = std::get_if<Parallelism>(&layout_)) check_degrees(*job, model_);
}

Sharding::Rule Sharding::rule_for(const TensorSpec& tensor) const {
  const auto* job = std::get_if<Parallelism>(&layout_);
  if (job == nullptr) return {};
  const TensorRole role = role_of(tensor);
  Rule rule{.split = role.split, .experts = role.experts};
  if (role.experts == Experts::One && job->ep > 1) {
    if (role.expert >= model_.experts) {
      invalid("'{}' is not among the config's {} experts", tensor.name, model_.experts);
    }
    rule.ep_rank = role.expert / (model_.experts / job->ep);
  }
  if (role.layer && *role.layer < model_.layers) {
    rule.stage = *role.layer * job->pp / model_.layers;
  } else if (role.is_embedding && !role.layer) {
    rule.in_last_stage_too = model_.tied;
  } else {
    rule.stage = job->pp - 1;
  }
  return rule;
}

std::optional<layout::Selection> Sharding::held_by(std::int64_t rank, const Rule& rule,
                                                   const TensorSpec& tensor) const {
  std::optional<layout::Selection> held;
  if (const auto* mesh = std::get_if<layout::MeshLayout>(&layout_)) {
    check_cuts(*mesh, rank, tensor.shape, tensor.dtype);
    held = layout::select(mesh->slice(rank, tensor.shape.size()), tensor.shape);
  } else {
    held = select_part(rank, std::get<Parallelism>(layout_), model_, rule, tensor);
  }
  const auto is_empty = [](const Intervals& dim) { return layout::count_indices(dim) == 0; };
  if (held && std::ranges::any_of(held->intervals, is_empty)) return std::nullopt;
  return held;
}

std::vector<Ranks> Sharding::replica_sets() const {
  std::vector<Ranks> sets;
  std::map<Shape, std::size_t> numbers;
  for (std::int64_t rank = 0; rank < world_size(); ++rank) {
    const auto [set, added] = numbers.try_emplace(dividing_coordinates(rank, layout_), sets.size());
    if (added) sets.emplace_back();
    sets[set->second].push_back(rank);
  }
  return sets;
}

}  // namespace shardwire::tools::job
