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
  return std::ranges::equal(left.holders, right.holders, [](const Holder& a, const Holder& b) {
    const bool empty = count_elements(layout::local_shape(a.entry->selection())) == 0;
    return a.entry->type() == b.entry->type() && a.entry->form->shard == b.entry->form->shard &&
           a.entry->offset == b.entry->offset &&
           (empty || a.manifest->buffers.front()[a.entry->place] ==
                         b.manifest->buffers.front()[b.entry->place]);
  });
}

layout::Selection selection_of(layout::Box box) {
  layout::Selection selection;
  selection.runs.reserve(box.size());
  for (const layout::Run& run : box) selection.runs.push_back({run});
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
    std::set<layout::Run> runs;
    for (const layout::Box box : boxes) runs.insert(box[dim]);
    auto& joined = grid.runs.emplace_back();
    for (const layout::Run& run : runs) {
      if (joined.empty() || joined.back().stop < run.start) joined.push_back(run);
      joined.back().stop = std::max(joined.back().stop, run.stop);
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

ReadPlan::ReadPlan(ClientCore& client, std::shared_ptr<const Destinations> destinations,
                   Purpose purpose, std::span<const Need> needs, const FindHolders& holders)
    : client_(client),
      destinations_(std::move(destinations)),
      purpose_(purpose),
      suspects_(client.suspects.current()),
      planner_(client.endpoint.address().id) {
  for (const Need& need : needs) {
    try {
      add_copies(need, holders(need.target));
    } catch (const Error& error) {
      const std::string& key = destinations_->targets()[need.target].key;
      throw in_context(fmt::format("cannot read '{}'", key), error);
    }
  }
  list_manifests_once();
}

ReadPlan::ReadPlan(ClientCore& client, const std::shared_ptr<const Destinations>& destinations,
                   std::span<const Located> located)
    : ReadPlan(client, destinations, Purpose::Fill, needs_between(*destinations, 0, located.size()),
               [&](std::size_t target) { return located[target].holders; }) {
  const auto& targets = destinations->targets();
  std::set<std::size_t> summed;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const std::size_t twin = targets[i].twin;
    if (twin == i ||
        (targets[twin].shard == targets[i].shard && same_memory(located[twin], located[i]))) {
      continue;
    }
    ties_.emplace_back(twin, i);
    summed.insert({twin, i});
  }
  if (summed.empty()) return;
  std::vector<Need> needs;
  needs.reserve(summed.size());
  for (const std::size_t target : summed) needs.push_back({target});
  tie_sums_ =
      std::make_unique<ReadPlan>(client, destinations, Purpose::Sum, needs,
                                 [&](std::size_t target) { return located[target].holders; });
  // They are leased together.
  for (const Supplier& supplier : tie_sums_->suppliers_) {
    for (const ManifestPtr& manifest : supplier.manifests) {
      supplier_of({.manifest = manifest, .member = supplier.member});
    }
  }
  list_manifests_once();
}

void ReadPlan::list_manifests_once() {
  for (Supplier& supplier : suppliers_) {
    auto& manifests = supplier.manifests;
    std::ranges::sort(manifests);
    manifests.erase(std::unique(manifests.begin(), manifests.end()), manifests.end());
  }
}

bool ReadPlan::is_stale() const {
  return destinations_->is_stale() || suspects_ != client_.suspects.current();
}

ReadPlan::Supplier& ReadPlan::supplier_of(const Holder& holder) {
  const auto [entry, added] = supplier_numbers_.try_emplace(holder.supplier(), suppliers_.size());
  if (added) {
    suppliers_.emplace_back();
    suppliers_.back().owner = holder.manifest->owner;
    suppliers_.back().member = holder.member;
  }
  Supplier& supplier = suppliers_[entry->second];
  if (supplier.manifests.empty() || supplier.manifests.back() != holder.manifest) {
    supplier.manifests.push_back(holder.manifest);
  }
  return supplier;
}

void ReadPlan::add_copies(const Need& need, const std::vector<Holder>& holders) {
  const Destinations::Target& target = destinations_->targets()[need.target];
  const TensorType& type = target.type.value();
  std::vector<layout::Source> sources;
  sources.reserve(holders.size());
  for (const Holder& holder : holders) {
    const datapath::PeerAddress& owner = holder.manifest->owner;
    if (holder.entry->type() != type) {
      invalid("it is {} at {}, but {} elsewhere", to_string(holder.entry->type()), owner.address,
              to_string(type));
    }
    const auto number = owner_numbers_.try_emplace(owner.id, owner_numbers_.size()).first->second;
    const int suspicion = datapath::Suspects::rank_of(suspects_, owner.id);
    const int standing =
        static_cast<int>(suspicion != 0 ? Standing::Suspect : holder.standing) + suspicion;
    const int far = owner.host == client_.endpoint.address().host ? 0 : 1;
    int distance = (2 * standing) + far;
    if (holder.entry->form->per_rank) {
      // Every reader must choose alike, so neither nearness nor its own leases count.
      const int tier = suspicion != 0 ? 2 : static_cast<int>(holder.standing != Standing::Relay);
      distance = static_cast<int>((tier * kMaxWorldSize) + (holder.rank & (kMaxWorldSize - 1)));
    }
    sources.push_back({&holder.entry->form->shard, number, distance});
  }
  const auto note = [&](layout::Box box, std::size_t source) {
    const Holder& holder = holders[source];
    Supplier& supplier = supplier_of(holder);
    const std::size_t entry = holder.entry - holder.manifest->entries.data();
    supplier.first_entry = std::min(supplier.first_entry, entry);
    supplier.entries_needed = std::max(supplier.entries_needed, entry + 1);
    supplier.boxes_.push_back(
        {need.target, holder.manifest.get(), holder.entry, supplier.box_runs_.size()});
    supplier.box_runs_.insert(supplier.box_runs_.end(), box.begin(), box.end());
  };
  const auto unit = static_cast<std::int64_t>(element_size(type.dtype));
  const layout::Selection& wanted = need.part ? *need.part : target.shard.selection;
  for (layout::PlannedCopy& planned :
       planner_.plan(type.shape, unit, target.shard, sources, wanted, std::cref(note))) {
    const Holder& holder = holders[planned.source];
    planned.copy.source_offset = checked_add(planned.copy.source_offset, holder.entry->offset);
    supplier_of(holder).items_.push_back(
        {holder.manifest.get(), holder.entry->place, std::move(planned.copy), need.target});
  }
}

std::vector<Piece> ReadPlan::Supplier::pieces() const {
  std::map<std::tuple<std::size_t, const Manifest*, const Entry*>, std::vector<layout::Box>> groups;
  for (const Chosen& box : boxes_) {
    groups[{box.target, box.manifest, box.entry}].push_back(
        std::span(box_runs_).subspan(box.first_run, box.entry->type().shape.size()));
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

datapath::Batch& ReadPlan::batch(std::size_t supplier, std::uint32_t buffer) {
  Supplier& from = suppliers_[supplier];
  std::unique_ptr<datapath::Batch>& batch = from.batches_[buffer];
  if (batch) return *batch;
  std::vector<datapath::ReadItem> items;
  items.reserve(from.items_.size());
  for (const Supplier::Item& item : from.items_) {
    if (buffer >= item.manifest->buffers.size()) invalid("a lease names an unknown buffer");
    const Place& place = item.manifest->buffers[buffer][item.place];
    const auto& region = destinations_->targets()[item.target].region;
    items.push_back({place.region, purpose_ == Purpose::Fill ? region : nullptr, item.copy});
    items.back().copy.source_offset = checked_add(item.copy.source_offset, place.offset);
  }
  batch = std::make_unique<datapath::Batch>(client_.endpoint, from.owner, std::move(items),
                                            client_.method);
  return *batch;
}

}  // namespace shardwire::engine
