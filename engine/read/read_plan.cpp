#include "engine/read/read_plan.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"

namespace shardwire::engine {
namespace {

/// Whether two keys are one tensor at every volume.
bool same_memory(const Located& left, const Located& right) {
  return std::ranges::equal(
      left.locations, right.locations, [](const ShardLocation& a, const ShardLocation& b) {
        const bool empty = count_elements(layout::local_shape(a.entry->selection())) == 0;
        return a.entry->type() == b.entry->type() && a.entry->form->shard == b.entry->form->shard &&
               a.entry->offset == b.entry->offset &&
               (empty || a.manifest->buffers.front()[a.entry->place] ==
                             b.manifest->buffers.front()[b.entry->place]);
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
    elements += count_elements(layout::local_shape(selection_of(box)));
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
  if (count_elements(layout::local_shape(grid)) == elements) return {grid};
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
                   Purpose purpose, std::span<const Need> needs, const FindLocations& locations)
    : context_(context),
      destinations_(std::move(destinations)),
      purpose_(purpose),
      suspects_(context.data_path.health().suspects()),
      planner_(static_cast<std::uint64_t>(context.data_path.address().id)) {
  for (const Need& need : needs) {
    try {
      add_copies(need, locations(need.target));
    } catch (const Error& error) {
      const std::string& key = destinations_->targets()[need.target].key;
      throw in_context(fmt::format("cannot read '{}'", key), error);
    }
  }
  list_manifests_once();
}

ReadPlan::ReadPlan(ReadContext& context, const std::shared_ptr<const Destinations>& destinations,
                   std::span<const Located> located)
    : ReadPlan(context, destinations, Purpose::Fill,
               needs_between(*destinations, 0, located.size()),
               [&](std::size_t target) { return located[target].locations; }) {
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
  tie_sums_ =
      std::make_unique<ReadPlan>(context, destinations, Purpose::Sum, needs,
                                 [&](std::size_t target) { return located[target].locations; });
  // They are leased together.
  for (const PlanSource& source : tie_sums_->sources_) {
    for (const ManifestPtr& manifest : source.manifests) {
      source_of({.manifest = manifest, .member = source.member});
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

PlanSource& ReadPlan::source_of(const ShardLocation& location) {
  const auto [entry, added] = source_numbers_.try_emplace(location.source(), sources_.size());
  if (added) {
    sources_.emplace_back();
    sources_.back().owner = location.manifest->owner;
    sources_.back().member = location.member;
  }
  PlanSource& source = sources_[entry->second];
  if (source.manifests.empty() || source.manifests.back() != location.manifest) {
    source.manifests.push_back(location.manifest);
  }
  return source;
}

void ReadPlan::add_copies(const Need& need, const std::vector<ShardLocation>& locations) {
  const Destinations::Target& target = destinations_->targets()[need.target];
  const TensorType& type = target.type.value();
  std::vector<layout::Source> shards;
  shards.reserve(locations.size());
  for (const ShardLocation& location : locations) {
    const datapath::PeerAddress& owner = location.manifest->owner;
    if (location.entry->type() != type) {
      invalid("it is {} at {}, but {} elsewhere", to_string(location.entry->type()), owner.address,
              to_string(type));
    }
    const auto number = owner_numbers_.try_emplace(owner.id, owner_numbers_.size()).first->second;
    const int suspicion = location.priority == SourcePriority::Dropped
                              ? static_cast<int>(suspects_.size()) + 1
                              : datapath::SourceHealth::rank_of(suspects_, owner.id);
    const int priority =
        static_cast<int>(suspicion != 0 ? SourcePriority::Suspect : location.priority) + suspicion;
    const int far = owner.host == context_.data_path.address().host ? 0 : 1;
    int distance = (2 * priority) + far;
    if (location.entry->form->per_rank) {
      // Every reader must choose alike, so neither nearness nor its own leases count.
      const int tier = suspicion != 0
                           ? 2 + static_cast<int>(location.priority == SourcePriority::Dropped)
                           : static_cast<int>(location.priority != SourcePriority::Relay);
      distance = static_cast<int>((tier * kMaxWorldSize) + (location.rank & (kMaxWorldSize - 1)));
    }
    shards.push_back({&location.entry->form->shard, number, distance});
  }
  const auto note = [&](layout::Box box, std::size_t shard) {
    const ShardLocation& location = locations[shard];
    PlanSource& source = source_of(location);
    const std::size_t entry = location.entry - location.manifest->entries.data();
    source.first_entry = std::min(source.first_entry, entry);
    source.entries_needed = std::max(source.entries_needed, entry + 1);
    source.boxes_.push_back(
        {need.target, location.manifest.get(), location.entry, source.box_intervals_.size()});
    source.box_intervals_.insert(source.box_intervals_.end(), box.begin(), box.end());
  };
  const auto unit = static_cast<std::int64_t>(element_size(type.dtype));
  const layout::Selection& wanted = need.part ? *need.part : target.shard.selection;
  for (layout::PlannedCopy& planned :
       planner_.plan(type.shape, unit, target.shard, shards, wanted, std::cref(note))) {
    const ShardLocation& location = locations[planned.source];
    planned.copy.source_offset = checked_add(planned.copy.source_offset, location.entry->offset);
    source_of(location).items_.push_back(
        {location.manifest.get(), location.entry->place, std::move(planned.copy), need.target});
  }
}

std::vector<Piece> PlanSource::pieces() const {
  std::map<std::tuple<std::size_t, const Manifest*, const Entry*>, std::vector<layout::Box>> groups;
  for (const Chosen& box : boxes_) {
    groups[{box.target, box.manifest, box.entry}].push_back(
        std::span(box_intervals_).subspan(box.first_interval, box.entry->type().shape.size()));
  }
  std::vector<Piece> pieces;
  for (const auto& [origin, boxes] : groups) {
    const auto& [target, manifest, entry] = origin;
    for (layout::Selection& part : selections_of(boxes)) {
      pieces.push_back({target, manifest, entry, std::move(part)});
    }
  }
  return pieces;
}

datapath::PeerBatch& ReadPlan::batch(std::size_t source, std::uint32_t buffer) {
  PlanSource& from = sources_[source];
  std::unique_ptr<datapath::PeerBatch>& batch = from.batches_[buffer];
  if (batch) return *batch;
  std::vector<datapath::ReadItem> items;
  items.reserve(from.items_.size());
  for (const PlanSource::Item& item : from.items_) {
    if (buffer >= item.manifest->buffers.size()) invalid("a lease names an unknown buffer");
    const Place& place = item.manifest->buffers[buffer][item.place];
    const auto& region = destinations_->targets()[item.target].region;
    items.push_back({place.region, purpose_ == Purpose::Fill ? region : nullptr, item.copy});
    items.back().copy.source_offset = checked_add(item.copy.source_offset, place.offset);
  }
  batch = std::make_unique<datapath::PeerBatch>(context_.data_path, from.owner, std::move(items),
                                                context_.method);
  return *batch;
}

}  // namespace shardwire::engine
