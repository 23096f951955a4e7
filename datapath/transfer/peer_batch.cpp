#include "datapath/transfer/peer_batch.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "core/checked.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::datapath {
namespace {

constexpr std::chrono::minutes kAvoidedFor{1};
constexpr std::size_t kQuicklyBoundItems = 256;

bool reaches_a_gpu(transport::Transport& transport, const ReadList& list,
                   std::span<const ReadList::Item> items) {
  return std::ranges::any_of(items, [&](const ReadList::Item& item) {
    const std::shared_ptr<Region>& region = list.destination(item).region;
    return region && region->device().is_gpu() && region->registration(transport) != nullptr;
  });
}

}  // namespace

PeerBatch::PeerBatch(DataPath& data_path, PeerAddress owner, ReadList list, RoutingRules rules)
    : data_path_(&data_path), owner_(std::move(owner)), list_(std::move(list)), rules_(rules) {
  rules_.require_gpu_direct = data_path.transports()->require_gpu_direct;
  std::vector<layout::Extent> written;
  written.reserve(list_.patterns.size());
  for (const Pattern& pattern : list_.patterns) {
    written.push_back(layout::extent(pattern.copy, layout::Side::Destination));
  }
  for (const ReadList::Item& item : list_.items) {
    const Pattern& pattern = list_.pattern(item);
    // Not all regions are imported, and no distance between two items may overflow.
    layout::check_bounds(pattern.source, item.source.offset, layout::Side::Source, INT64_MAX / 2);
    if (const Destination& to = list_.destination(item); to.region) {
      layout::check_bounds(written[item.pattern], to.offset, layout::Side::Destination,
                           to.region->size());
    }
    useful_bytes_ = checked_add(useful_bytes_, pattern.bytes);
  }
}

PeerBatch::PeerBatch(DataPath& data_path, PeerAddress owner, std::vector<ReadItem> items,
                     Method method, Flow flow)
    : PeerBatch(data_path, std::move(owner), ReadList(std::move(items)),
                RoutingRules{method, flow, SmallCopies::OneSided}) {}

PeerBatch::~PeerBatch() {
  forget_lists();
}

void PeerBatch::forget_lists() {
  const KeptLists kept = std::exchange(kept_lists_, {});
  if (!kept.asked) return;
  peer_->notify(wire::Verb::ForgetLists, net::encode(wire::CopyListT{.batch = kept.id}));
}

void PeerBatch::expect(const Base& base, const Changes* marked) {
  if (!std::exchange(keeps_step_digests_, false) || base.bases > 0 ||
      base.version != base_.version) {
    step_digests_.clear();
  }
  base_ = base;
  marked_ = marked;
}

void PeerBatch::rest() {
  held_sources_.clear();
  held_links_.clear();
}

void PeerBatch::avoid(transport::Transport& transport, const Error& reason) {
  avoided_.insert_or_assign(&transport, Peer::Refusal{reason, Clock::now() + kAvoidedFor});
  is_bound_ = false;
}

void PeerBatch::avoid_gpu_slots(const Error& reason) {
  no_gpu_slots_ = {reason, Clock::now() + kAvoidedFor};
  is_bound_ = false;
  data_path_->transports()->fallbacks.log(
      "gpu slots", LogLevel::Warning,
      fmt::format("short pieces of GPU memory {}, for want of a slot on the GPU: {}",
                  rules_.require_gpu_direct ? "are read one by one" : "pass through host memory",
                  reason.what()));
}

void PeerBatch::stage_more(transport::Transport& transport, const Error& reason) {
  if (rules_.require_gpu_direct) {
    avoid(transport, make_error(reason.code(), "require_gpu_direct is set, but {}", reason.what()));
    return;
  }
  if (rules_.staged_ends == StagedEnds::Both) {
    avoid(transport, reason);
    return;
  }
  const bool is_first = rules_.staged_ends == StagedEnds::None;
  rules_.staged_ends = is_first ? StagedEnds::Reader : StagedEnds::Both;
  staged_until_ = Clock::now() + kAvoidedFor;
  is_bound_ = false;
  data_path_->transports()->fallbacks.log(
      "staged ends", LogLevel::Warning,
      fmt::format("staging GPU memory through the host: {}", reason.what()));
}

bool PeerBatch::resume() {
  // A better transport gets its next try between runs, since trying it needs the owner's CPU.
  const bool due = held_links_.empty() && Clock::now() >= rebind_at_;
  if (due || !is_bound_ || peer_->lost()) return false;
  const auto hold_all = [](const auto& known, auto& held, auto weak) {
    while (held.size() < known.size()) {
      auto strong = std::invoke(weak, known[held.size()]).lock();
      if (!strong) return false;
      held.push_back(std::move(strong));
    }
    return true;
  };
  return hold_all(links_, held_links_, std::identity{}) &&
         hold_all(sources_, held_sources_, &Source::memory) &&
         std::ranges::all_of(held_links_,
                             [](const auto& link) { return link->channel->healthy(); });
}

bool PeerBatch::needs_owner() {
  if (resume() || list_.items.empty()) return false;
  // Each `get`, and each lease's generation word, is a new batch of regions that are known.
  return is_bound_ || list_.items.size() > kQuicklyBoundItems ||
         !data_path_->peer(owner_)->has_imported(list_.items.front().source.region);
}

const transport::RemoteMemory& PeerBatch::source(const Way& way, RegionId region) const {
  const std::pair<const Link*, RegionId> key(way.link, region);
  const auto found = std::ranges::lower_bound(sources_, key, {}, &Source::key);
  return *held_sources_.at(found - sources_.begin());
}

void PeerBatch::bind(const Deadline& deadline) {
  if (resume()) return;
  rest();
  forget_lists();
  step_digests_.clear();
  is_bound_ = false;
  ways_.clear();
  sources_.clear();
  links_.clear();
  peer_ = data_path_->peer(owner_);
  rebind_at_ = Clock::time_point::max();
  std::erase_if(avoided_, [](const auto& entry) { return entry.second.retry_at <= Clock::now(); });
  if (no_gpu_slots_ && no_gpu_slots_->retry_at <= Clock::now()) no_gpu_slots_.reset();
  if (no_gpu_slots_) rebind_at_ = no_gpu_slots_->retry_at;
  rules_.gpu_slots = !no_gpu_slots_;
  if (staged_until_ <= Clock::now()) rules_.staged_ends = StagedEnds::None;
  if (rules_.staged_ends != StagedEnds::None) rebind_at_ = std::min(rebind_at_, staged_until_);

  // In this order the owner's memory is read in one sweep, and neighbours are found.
  std::span unbound(list_.items);
  if (!std::ranges::is_sorted(unbound, {}, &ReadList::Item::source)) {
    std::ranges::sort(unbound, {}, &ReadList::Item::source);
  }
  std::vector<std::string> reasons;
  ErrorCode code = ErrorCode::Unsupported;
  Transports& transports = *data_path_->transports();
  for (const auto& transport : transports.preferred_first) {
    if (unbound.empty()) break;
    const bool last = transport == transports.preferred_first.back();
    if (!last && transport->is_local() && owner_.host != data_path_->address().host) continue;
    std::optional<Error> refusal = known_refusal(*transport, last);
    if (!refusal) {
      const bool defers = transport->is_local() && !last && !rules_.require_gpu_direct;
      Routed routed = bind_over(*transport, unbound, defers, deadline);
      if (routed.deferred) routed = bind_without_ipc(*transport, routed.refused, deadline);
      unbound = routed.refused;
      refusal = std::move(routed.refusal);
    }
    if (!refusal) continue;
    if (refusal->code() != ErrorCode::Unsupported) code = refusal->code();
    reasons.push_back(fmt::format("{}: {}", transport->name(), refusal->what()));
    if (last) break;
    transports.fallbacks.log(fmt::format("{} {}", transport->name(), to_string(refusal->code())),
                             LogLevel::Warning, "falling back from " + reasons.back());
  }
  if (!unbound.empty()) {
    avoided_.clear();
    if (no_gpu_slots_) reasons.emplace_back(std::exchange(no_gpu_slots_, {})->error.what());
    fail(code, "cannot read from {} ({})", owner_.label(), join(reasons, "; "));
  }
  in_memory_ = std::ranges::all_of(ways_, [](const Way& way) {
    return way.link->transport->is_local() && way.route.method == Method::Direct &&
           !way.device.is_gpu();
  });
  if (rules_.is_repeated) kept_lists_.id = random_id();
  is_bound_ = true;
}

/// The last transport is tried whatever it said before, since there is nothing to fall back on.
std::optional<Error> PeerBatch::known_refusal(transport::Transport& transport, bool last) {
  std::optional<Peer::Refusal> refusal = last ? std::nullopt : peer_->recent_refusal(transport);
  if (const auto avoided = avoided_.find(&transport); avoided != avoided_.end()) {
    refusal = avoided->second;
  }
  if (!refusal) return {};
  rebind_at_ = std::min(rebind_at_, refusal->retry_at);
  return refusal->error;
}

/// A NIC may reach what CUDA IPC cannot map. Only what none does is staged.
Routed PeerBatch::bind_without_ipc(transport::Transport& local, std::span<ReadList::Item> items,
                                   const Deadline& deadline) {
  for (const auto& other : data_path_->transports()->preferred_first) {
    if (other->is_local() || known_refusal(*other, false)) continue;
    if (reaches_a_gpu(*other, list_, items)) {
      items = bind_over(*other, items, true, deadline).refused;
    }
  }
  return bind_over(local, items, false, deadline);
}

Routed PeerBatch::bind_over(transport::Transport& transport, std::span<ReadList::Item> items,
                            bool defers_staging, const Deadline& deadline) {
  std::vector<RegionId> regions;
  std::shared_ptr<Link> link;
  std::vector<Import> imports;
  try {
    link = peer_->link(transport, deadline);
    RoutingRules first = rules_;
    if (!first.require_gpu_direct) first.gpu_slots &= reaches_a_gpu(transport, list_, items);
    regions = regions_to_import(list_, items, transport, first, false);
    imports = peer_->import(*link, regions, deadline);
    const auto reaches_gpu = [](const Import& import) {
      return import.device.is_gpu() && import.memory && import.memory->model().readable;
    };
    if (std::ranges::any_of(imports, reaches_gpu)) {
      regions = regions_to_import(list_, items, transport, rules_, true);
      if (regions.size() > imports.size()) imports = peer_->import(*link, regions, deadline);
    }
  } catch (const Error& error) {
    if (!is_transport_failure(error)) throw;
    return {.refused = items, .refusal = known_refusal(transport, false).value_or(error)};
  }
  if (std::ranges::count(held_links_, link) == 0) links_.push_back(held_links_.emplace_back(link));
  hold_sources(*link, regions, imports);

  rules_.defers_staging = defers_staging;
  Routed routed = route_items(list_, items, *link, regions, imports, rules_, deadline);
  if (!routed.ways.empty()) outlives_regions_ |= transport.is_local() || transport.pins_memory();
  ways_.insert(ways_.end(), routed.ways.begin(), routed.ways.end());
  return routed;
}

void PeerBatch::hold_sources(const Link& link, std::span<const RegionId> regions,
                             std::span<const Import> imports) {
  for (std::size_t i = 0; i < regions.size(); ++i) {
    if (imports[i].memory) sources_.push_back({&link, regions[i], imports[i].memory});
  }
  std::ranges::sort(sources_, {}, &Source::key);
  // `imports` and the old list hold them all until this one does.
  std::vector<std::shared_ptr<transport::RemoteMemory>> held;
  held.reserve(sources_.size());
  for (const Source& source : sources_) held.push_back(source.memory.lock());
  held_sources_ = std::move(held);
}

}  // namespace shardwire::datapath
