#include "datapath/transfer/peer_batch.hpp"

#include <algorithm>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "core/checked.hpp"
#include "core/text.hpp"
#include "layout/copies.hpp"

namespace shardwire::datapath {
namespace {

auto way(const PeerBatch::Bound& bound) {
  return std::tuple(bound.link, bound.route.method, bound.route.staged, bound.device,
                    bound.model->readable, bound.model->gpu_kernel);
}

constexpr std::chrono::minutes kAvoidedFor{1};

void check_method(const transport::LinkModel& model, Method method) {
  if (model.readable || method == Method::Auto || method == Method::Pack) return;
  fail(ErrorCode::Unsupported, "{}, so the method cannot be {}; use auto or pack{}",
       model.stages_gpu ? "only the owner can bring its GPU memory this way"
                        : "this process may not read the owner's memory",
       to_string(method), model.stages_gpu ? "" : ", or publish from Volume.empty");
}

}  // namespace

bool same_way(const PeerBatch::Bound& left, const PeerBatch::Bound& right) {
  return way(left) == way(right);
}

PeerBatch::PeerBatch(DataPath& data_path, PeerAddress owner, std::vector<ReadItem> items,
                     Method method, Flow flow)
    : data_path_(&data_path),
      owner_(std::move(owner)),
      items_(std::move(items)),
      method_(method),
      flow_(flow) {
  for (const ReadItem& item : items_) {
    if (item.destination) {
      layout::check_bounds(item.copy, layout::Side::Destination, item.destination->size());
    } else {
      digests_.resize(items_.size());
    }
    useful_bytes_ = checked_add(useful_bytes_, layout::total_bytes(item.copy));
  }
}

void PeerBatch::rest() {
  held_memories_.clear();
  held_links_.clear();
}

void PeerBatch::avoid(transport::Transport& transport, const Error& reason) {
  avoided_.insert_or_assign(&transport, Peer::Refusal{reason, Clock::now() + kAvoidedFor});
  stale_ = true;
}

bool PeerBatch::resume() {
  // A better transport gets its next try between runs, since trying it needs the owner's CPU.
  const bool due = held_links_.empty() && Clock::now() >= rebind_at_;
  if (due || stale_ || bound_.size() != items_.size() || !peer_ || peer_->lost()) return false;
  const auto hold_all = [](const auto& known, auto& held) {
    while (held.size() < known.size()) {
      if (!held.emplace_back(known[held.size()].lock())) return false;
    }
    return true;
  };
  return hold_all(links_, held_links_) && hold_all(memories_, held_memories_) &&
         std::ranges::all_of(held_links_,
                             [](const auto& link) { return link->channel->healthy(); });
}

void PeerBatch::bind(const Deadline& deadline) {
  if (resume()) return;
  rest();
  bound_.clear();
  bound_.reserve(items_.size());
  memories_.clear();
  links_.clear();
  peer_ = data_path_->peer(owner_);
  stale_ = false;
  rebind_at_ = Clock::time_point::max();
  std::erase_if(avoided_, [](const auto& entry) { return entry.second.retry_at <= Clock::now(); });

  std::vector<std::size_t> unbound(items_.size());
  std::iota(unbound.begin(), unbound.end(), 0);
  std::vector<std::string> reasons;
  ErrorCode code = ErrorCode::Unsupported;
  Transports& transports = *data_path_->transports();
  for (const auto& transport : transports.preferred_first) {
    if (unbound.empty()) break;
    const bool last = transport == transports.preferred_first.back();
    if (!last && transport->is_local() && owner_.host != data_path_->address().host) continue;
    std::optional<Error> refusal = known_refusal(*transport, last);
    if (!refusal) refusal = bind_over(*transport, unbound, deadline);
    if (!refusal) continue;
    if (refusal->code() != ErrorCode::Unsupported) code = refusal->code();
    reasons.push_back(fmt::format("{}: {}", transport->name(), refusal->what()));
    if (last) break;
    transports.fallbacks.log(fmt::format("{} {}", transport->name(), to_string(refusal->code())),
                             LogLevel::Warning, "falling back from " + reasons.back());
  }
  if (!unbound.empty()) {
    avoided_.clear();
    fail(code, "cannot read from {} ({})", owner_.label(), join(reasons, "; "));
  }
  std::ranges::stable_sort(bound_, {}, way);
  in_memory_ = std::ranges::all_of(bound_, [](const Bound& bound) {
    return bound.link->transport->is_local() && bound.route.method == Method::Direct &&
           !bound.device.is_gpu();
  });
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

std::optional<Error> PeerBatch::bind_over(transport::Transport& transport,
                                          std::vector<std::size_t>& unbound,
                                          const Deadline& deadline) {
  std::vector<RegionId> regions;
  regions.reserve(unbound.size());
  for (const std::size_t index : unbound) regions.push_back(items_[index].source);
  std::ranges::sort(regions);
  regions.erase(std::unique(regions.begin(), regions.end()), regions.end());

  std::shared_ptr<Link> link;
  std::vector<Import> imports;
  try {
    link = peer_->link(transport, deadline);
    imports = peer_->import(*link, regions, deadline);
  } catch (const Error& error) {
    if (!is_transport_failure(error)) throw;
    return known_refusal(transport, false).value_or(error);
  }
  links_.push_back(held_links_.emplace_back(link));
  for (const Import& import : imports) {
    if (import.memory) memories_.push_back(held_memories_.emplace_back(import.memory));
  }

  std::optional<Error> refusal;
  // A registration can pin gigabytes before it fails, so a destination gets one try.
  std::set<const Region*> refused;
  std::erase_if(unbound, [&](std::size_t index) {
    const ReadItem& item = items_[index];
    const Import& import =
        imports[std::ranges::lower_bound(regions, item.source) - regions.begin()];
    if (import.refusal) refusal = import.refusal;
    if (import.refusal || refused.contains(item.destination.get())) return false;
    try {
      bind_item(index, *link, *import.memory, deadline);
      return true;
    } catch (const Error& error) {
      if (!is_transport_failure(error)) throw;
      refused.insert(item.destination.get());
      refusal = error;
      return false;
    }
  });
  return refusal;
}

void PeerBatch::bind_item(std::size_t index, Link& link, transport::RemoteMemory& source,
                          const Deadline& deadline) {
  const ReadItem& item = items_[index];
  layout::check_bounds(item.copy, layout::Side::Source, source.size());
  const Device device = item.destination ? item.destination->device() : Device{};
  const bool through_host = method_ == Method::Span || method_ == Method::Pack;
  const transport::LinkModel& model = source.model_into(through_host ? Device{} : device, deadline);
  check_method(model, method_);
  Bound bound{index,  &link, &source, nullptr, choose_route(item.copy, model, method_),
              &model, device};
  if (!item.destination) {
    if (bound.route.method == Method::Direct) bound.route.method = Method::Span;
    bound.route.staged = true;
  }
  bool stages_gpu = model.stages_gpu && !through_host && item.destination;
  if (!bound.route.staged) {
    const transport::Registration* held = item.destination->registration(*link.transport);
    bound.route.staged = held == nullptr || !(held->takes_any_source() || model.gpu_kernel);
    bound.destination = bound.route.staged ? nullptr : held;
    stages_gpu = stages_gpu || (bound.route.staged && !through_host);
  }
  if (flow_ == Flow::Write && (!model.writable || bound.route.staged)) {
    fail(ErrorCode::Unsupported, "it cannot write this memory one-sidedly");
  }
  if (stages_gpu && data_path_->transports()->require_gpu_direct) {
    fail(ErrorCode::Unsupported,
         "require_gpu_direct is set, but the way from the owner's memory to {} leads through "
         "staging",
         to_string(device));
  }
  outlives_regions_ |= link.transport->is_local() || link.transport->pins_memory();
  bound_.push_back(bound);
}

}  // namespace shardwire::datapath
