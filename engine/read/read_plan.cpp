#include "engine/read/read_plan.hpp"

#include <algorithm>
#include <iterator>
#include <set>
#include <tuple>
#include <utility>

#include "core/checked.hpp"
#include "core/limits.hpp"

namespace shardwire::engine {
namespace {

/// A group is planned in parts that take turns among the replicas: so many for each of those.
constexpr std::int64_t kPartsForEachReplica = 4;
constexpr std::int64_t kMostParts = 64;
constexpr std::size_t kStepsBetweenChecks = 1024;

/// Whether two keys are one tensor at every volume.
bool same_memory(const Located& left, const Located& right) {
  return std::ranges::equal(
      left.locations(), right.locations(), [&](const ShardLocation& a, const ShardLocation& b) {
        return a.form->is_empty() ? b.form->is_empty() : left.entry(a).is_tied_to(right.entry(b));
      });
}

layout::Selection selection_of(layout::Box box) {
  layout::Selection selection;
  selection.intervals.reserve(box.size());
  for (const layout::Interval& interval : box) selection.intervals.push_back({interval});
  return selection;
}

/// Disjoint boxes as one selection if they form a grid, and otherwise as one each.
std::vector<layout::Selection> selections_of(std::span<const layout::Box> boxes) {
  layout::Selection grid;
  std::int64_t elements = 0;
  for (const layout::Box box : boxes) {
    elements += layout::count_selected(selection_of(box));
  }
  for (std::size_t dim = 0; dim < boxes.front().size(); ++dim) {
    std::set<layout::Interval> intervals;
    for (const layout::Box box : boxes) intervals.insert(box[dim]);
    auto& joined = grid.intervals.emplace_back();
    for (const layout::Interval& interval : intervals) {
      if (joined.empty() || joined.back().stop < interval.start) joined.push_back(interval);
      joined.back().stop = std::max(joined.back().stop, interval.stop);
    }
  }
  if (layout::count_selected(grid) == elements) return {grid};
  std::vector<layout::Selection> each(boxes.size());
  std::ranges::transform(boxes, each.begin(), selection_of);
  return each;
}

}  // namespace

std::vector<Need> needs_between(const Destinations& destinations, std::size_t first,
                                std::size_t last) {
  std::vector<Need> needs;
  for (std::size_t target = first; target < last; ++target) {
    if (destinations.bytes_of(target) > 0) needs.push_back({target});
  }
  return needs;
}

ReadPlan::ReadPlan(ReadContext& context, std::shared_ptr<const Destinations> destinations,
                   Purpose purpose, std::span<const Need> needs, const Supply& supply,
                   const Deadline& deadline)
    : context_(context),
      destinations_(std::move(destinations)),
      starts_(destinations_->starts()),
      purpose_(purpose),
      suspects_(context.data_path.health().suspects()),
      planner_(static_cast<std::uint64_t>(context.data_path.address().id)) {
  if (purpose == Purpose::Sum) {
    std::vector<datapath::Destination> nowhere = *starts_;
    for (datapath::Destination& start : nowhere) start = {nullptr, start.offset};
    starts_ = std::make_shared<const std::vector<datapath::Destination>>(std::move(nowhere));
  }
  group_needs(needs, supply, deadline);
  for (const NeedGroup& group : groups_) {
    try {
      plan_group(group, supply, deadline);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::Timeout || error.code() == ErrorCode::Cancelled) throw;
      const std::string& key = destinations_->targets()[group.targets.front()].key;
      throw in_context(fmt::format("cannot read '{}'", key), error);
    }
  }
  list_manifests_once();
}

ReadPlan::ReadPlan(ReadContext& context, const std::shared_ptr<const Destinations>& destinations,
                   std::span<const Located> located, const Deadline& deadline)
    : ReadPlan(context, destinations, Purpose::Fill,
               needs_between(*destinations, 0, located.size()),
               {[&](std::size_t target) { return std::vector{located[target]}; }}, deadline) {
  const auto& targets = destinations->targets();
  std::set<std::size_t> summed;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const std::size_t alias_of = targets[i].alias_of;
    if (alias_of == i || (targets[alias_of].shard == targets[i].shard &&
                          same_memory(located[alias_of], located[i]))) {
      continue;
    }
    ties_.emplace_back(alias_of, i);
    summed.insert({alias_of, i});
  }
  if (summed.empty()) return;
  std::vector<Need> needs;
  needs.reserve(summed.size());
  for (const std::size_t target : summed) needs.push_back({target});
  tie_sums_ = std::make_unique<ReadPlan>(
      context, destinations, Purpose::Sum, needs,
      Supply{[&](std::size_t target) { return std::vector{located[target]}; }}, deadline);
  // They are leased together.
  for (const PlanSource& source : tie_sums_->sources_) {
    for (const ManifestPtr& manifest : source.manifests) {
      source_of(manifest, source.member).copies_only &= source.copies_only;
    }
  }
  list_manifests_once();
}

void ReadPlan::list_manifests_once() {
  for (PlanSource& source : sources_) {
    auto& manifests = source.manifests;
    std::ranges::sort(manifests);
    manifests.erase(std::unique(manifests.begin(), manifests.end()), manifests.end());
  }
}

bool ReadPlan::is_stale() const {
  return destinations_->is_stale() || suspects_ != context_.data_path.health().suspects();
}

void ReadPlan::renew_members(const std::vector<Member>& members) {
  for (const auto& [state, manifest] : members) {
    for (PlanSource& source : sources_) {
      if (source.manifests.front()->id == manifest->id) source.member = state->id;
    }
  }
}

PlanSource& ReadPlan::source_of(const ManifestPtr& manifest, MemberId member) {
  const auto [entry, added] =
      source_numbers_.try_emplace({manifest->owner.id, member}, sources_.size());
  if (added) {
    sources_.emplace_back();
    sources_.back().owner = manifest->owner;
    sources_.back().member = member;
  }
  PlanSource& source = sources_[entry->second];
  if (source.manifests.empty() || source.manifests.back() != manifest) {
    source.manifests.push_back(manifest);
  }
  return source;
}

void ReadPlan::group_needs(std::span<const Need> needs, const Supply& supply,
                           const Deadline& deadline) {
  using Shardings = std::vector<std::pair<const Sharding*, SourcePriority>>;
  using Likeness = std::tuple<Shardings, const std::optional<layout::Selection>&,
                              const layout::Selection&, const Shape&, const Shape&, DType>;
  std::map<Likeness, NeedGroup*> groups;
  for (std::size_t done = 0; const Need& need : needs) {
    if (++done % kStepsBetweenChecks == 0) deadline.check("planning");
    const Destinations::Target& target = destinations_->targets()[need.target];
    const TensorType& type = target.type.value();
    std::vector<Located> located = supply.locate(need.target);
    Shardings shardings;
    for (const Located& each : located) shardings.emplace_back(each.sharding.get(), each.priority);
    NeedGroup*& group = groups[{std::move(shardings), need.part, target.shard.selection,
                                target.shard.strides, type.shape, type.dtype}];
    if (group == nullptr) group = &groups_.emplace_back(NeedGroup{located, need.part});
    group->targets.push_back(need.target);
    for (const Located& each : located) {
      std::ranges::copy(each.first_entries, std::back_inserter(group->first_entries));
    }
    group->columns = group->first_entries.size() / group->targets.size();
  }
}

int ReadPlan::distance_to(const ShardLocation& location, SourcePriority priority) const {
  const datapath::PeerAddress& owner = location.manifest->owner;
  const int suspicion = priority == SourcePriority::Dropped
                            ? static_cast<int>(suspects_.size()) + 1
                            : datapath::SourceHealth::rank_of(suspects_, owner.id);
  if (location.form->per_rank) {
    // Every reader must choose alike, so neither nearness nor its own leases count.
    const int tier = suspicion != 0 ? 2 + static_cast<int>(priority == SourcePriority::Dropped)
                                    : static_cast<int>(priority != SourcePriority::Relay);
    return static_cast<int>((tier * kMaxWorldSize) + (location.rank & (kMaxWorldSize - 1)));
  }
  const int order =
      static_cast<int>(suspicion != 0 ? SourcePriority::Suspect : priority) + suspicion;
  return (2 * order) + (owner.host == context_.data_path.address().host ? 0 : 1);
}

void ReadPlan::plan_group(const NeedGroup& group, const Supply& supply, const Deadline& deadline) {
  const Destinations::Target& target = destinations_->targets()[group.targets.front()];
  const TensorType& type = target.type.value();
  const layout::Selection& wanted = group.part ? *group.part : target.shard.selection;
  std::vector<Candidate> candidates;
  std::vector<layout::Source> shards;
  std::int64_t replicas = 0;
  for (std::size_t column = 0; const Located& located : group.located) {
    if (!located.sharding) continue;
    for (const ShardLocation* each : {&located.locations().front(), located.sharding->odd_one}) {
      if (each == nullptr || each->form->type == type) continue;
      invalid("it is {} at {}, but {} elsewhere", to_string(each->form->type),
              each->manifest->owner.address, to_string(type));
    }
    for (const std::size_t number : located.sharding->index.near(wanted)) {
      const ShardLocation& location = located.locations()[number];
      const auto priority = supply.prioritise
                                ? supply.prioritise(location.source(), located.priority)
                                : located.priority;
      if (!priority) continue;
      const auto owner =
          owner_numbers_.try_emplace(location.manifest->owner.id, owner_numbers_.size()).first;
      candidates.push_back({&location, column + location.column});
      shards.push_back({&location.form->shard, owner->second, distance_to(location, *priority)});
    }
    column += located.first_entries.size();
    replicas += located.sharding->copies;
  }

  const layout::Shard destination{target.shard.selection, 0, target.shard.strides};
  const auto unit = static_cast<std::int64_t>(element_size(type.dtype));
  const std::size_t tensors = group.targets.size();
  const std::size_t parts =
      replicas > 1
          ? std::min({std::ssize(group.targets), kPartsForEachReplica * replicas, kMostParts})
          : 1;
  for (std::size_t part = 0; part < parts; ++part) {
    deadline.check("planning");
    const std::size_t first = part * tensors / parts;
    const std::size_t end = (part + 1) * tensors / parts;
    std::map<std::size_t, PlanSource::Series> by_shard;
    std::size_t boxes = 0;
    const auto note = [&](layout::Box box, std::size_t shard) {
      if (++boxes % kStepsBetweenChecks == 0) deadline.check("planning");
      const auto [location, column] = candidates[shard];
      PlanSource::Series& series =
          by_shard.try_emplace(shard, PlanSource::Series{&group, first, end, location, column})
              .first->second;
      series.boxes.insert(series.boxes.end(), box.begin(), box.end());
      ++series.box_count;
    };
    for (layout::PlannedCopy& planned :
         planner_.plan(type.shape, unit, destination, shards, wanted, std::cref(note),
                       static_cast<std::int64_t>(end - first))) {
      by_shard.at(planned.source).copies.push_back(std::move(planned.copy));
    }
    for (auto& [shard, series] : by_shard) add_series(std::move(series));
  }
}

void ReadPlan::add_series(PlanSource::Series series) {
  PlanSource& source = source_of(series.location->manifest, series.location->member);
  std::uint32_t lowest = UINT32_MAX;
  std::uint32_t highest = 0;
  for (std::size_t target = series.first; target < series.end; ++target) {
    lowest = std::min(lowest, series.entry(target));
    highest = std::max(highest, series.entry(target));
  }
  source.first_entry = std::min<std::size_t>(source.first_entry, lowest);
  source.entries_needed = std::max(source.entries_needed, std::size_t{highest} + 1);
  source.copies_only &= series.location->form->outlasts_retract;
  source.series_.push_back(std::move(series));
}

std::vector<Piece> PlanSource::pieces() const {
  std::vector<Piece> pieces;
  for (const Series& series : series_) {
    const std::size_t dims = series.location->form->type.shape.size();
    std::vector<layout::Box> boxes;
    boxes.reserve(series.box_count);
    for (std::size_t box = 0; box < series.box_count; ++box) {
      boxes.push_back(std::span(series.boxes).subspan(box * dims, dims));
    }
    std::vector<std::shared_ptr<const layout::Selection>> parts;
    for (layout::Selection& part : selections_of(boxes)) {
      parts.push_back(std::make_shared<const layout::Selection>(std::move(part)));
    }
    for (std::size_t target = series.first; target < series.end; ++target) {
      const Entry entry{series.location->manifest.get(), series.entry(target)};
      for (const auto& part : parts) {
        pieces.push_back({series.group->targets[target], entry, part});
      }
    }
  }
  return pieces;
}

datapath::PeerBatch& ReadPlan::batch(std::size_t source, std::uint32_t buffer, bool delta) {
  PlanSource& from = sources_[source];
  std::unique_ptr<datapath::PeerBatch>& batch = from.batches_[{buffer, delta}];
  if (batch) return *batch;
  datapath::ReadList list;
  list.destinations = starts_;
  std::size_t items = 0;
  for (const PlanSource::Series& series : from.series_) {
    items += series.copies.size() * (series.end - series.first);
  }
  list.items.reserve(items);
  const Manifest* manifest = nullptr;
  std::vector<Place> places;
  for (const PlanSource::Series& series : from.series_) {
    if (manifest != series.location->manifest.get()) {
      manifest = series.location->manifest.get();
      if (buffer >= context_.places.known_buffers(*manifest))
        invalid("a lease names an unknown buffer");
      places = context_.places.of(*manifest, buffer, from.first_entry, from.entries_needed);
    }
    for (const StridedCopy& copy : series.copies) {
      const auto pattern = static_cast<std::uint32_t>(list.patterns.size());
      const std::int64_t into_shard = copy.source_offset;
      list.patterns.emplace_back(
          StridedCopy{0, copy.destination_offset, copy.run_length, copy.loops});
      for (std::size_t target = series.first; target < series.end; ++target) {
        const Place& shard = places[series.entry(target) - from.first_entry];
        list.items.push_back({{shard.region, checked_add(shard.offset, into_shard)},
                              pattern,
                              series.group->targets[target]});
      }
    }
  }
  batch = std::make_unique<datapath::PeerBatch>(
      context_.data_path, from.owner, std::move(list),
      datapath::RoutingRules{
          .method = context_.method, .is_repeated = destinations_->are_kept(), .delta = delta});
  return *batch;
}

}  // namespace shardwire::engine
