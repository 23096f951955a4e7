#include "verbs/rails.hpp"

#include <algorithm>
#include <chrono>
#include <optional>
#include <tuple>
#include <utility>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "verbs/queues/memory.hpp"
#include "verbs/queues/send_queue.hpp"
#include "verbs/routes.hpp"

namespace shardwire::verbs {
namespace {

using Standing = PortHistory::Standing;

constexpr int kJobsForEachLane = 2;
/// With no more than this to do, a device is done before another lane could be opened.
constexpr std::int64_t kShortBacklog = transport::kVerbsLink.job_bytes;
/// Jobs may be waiting for the answer, and the owner's NIC serves them even if its CPU does not.
constexpr Seconds kAnswerTimeout{2};
constexpr std::chrono::seconds kPauseAfterFailure{1};

/// How far a segment's two memories are from two devices.
struct Remoteness {
  unsigned from_gpus = 0;
  unsigned from_hosts = 0;
};

Remoteness remoteness(const transport::Segment& segment, std::uint32_t local_device,
                      std::uint32_t remote_device) {
  Remoteness sum;
  const auto add = [&](const RegionKeys& memory, std::uint32_t device) {
    const Distance distance = memory.distances[device];
    if (memory.on_gpu) sum.from_gpus += static_cast<unsigned>(distance);
    if (!memory.on_gpu && distance == Distance::Far) ++sum.from_hosts;
  };
  add(static_cast<const PeerMemory*>(segment.source)->keys(), remote_device);
  add(static_cast<const PinnedMemory*>(segment.destination)->remote_keys(), local_device);
  return sum;
}

Remoteness remoteness(const transport::Segment& segment, const Lane& lane) {
  return remoteness(segment, lane.rules().local_device, lane.rules().remote_device);
}

Remoteness remoteness(const transport::Segment& segment, const Path& path) {
  return remoteness(segment, path.local.device, path.remote.device);
}

using LaneCost = std::tuple<unsigned, std::size_t, unsigned>;

// A GPU's link is no faster than one NIC, so further NICs would only load the links between them.
// Host memory can feed them all: a far one takes a job once the near ones have twice its backlog.
LaneCost lane_cost(const Remoteness& way, std::size_t backlog) {
  return {way.from_gpus, (backlog + 1) << way.from_hosts, way.from_hosts};
}

auto lane_cost(const Lane& lane, const transport::Segment& segment) {
  return std::pair(!lane.healthy(), lane_cost(remoteness(segment, lane), lane.backlog()));
}

/// Whether the lanes to all owners together leave some of the port's rate unused.
bool has_room(const Port& port) {
  return *port.busy_lanes < port.settings.queue_pairs;
}

}  // namespace

std::shared_ptr<Rails> Rails::create(PortHistory& history, ThreadPool& openers,
                                     std::unique_ptr<Dialer> dialer, transport::Remote remote,
                                     const std::vector<PortPair>& pairs, const Dialed& first) {
  auto rails =
      std::make_shared<Rails>(history, openers, std::move(dialer), std::move(remote), pairs);
  rails->record(first);
  const std::lock_guard lock(rails->mutex_);
  rails->adopt(first);
  // No job may ever ask for these, and first lanes avoid them until a probe is answered.
  for (Rail& rail : rails->rails_) {
    if (history.standing(rail.path) == Standing::Due && rails->may_open(rail))
      rails->want_lane(rail);
  }
  return rails;
}

Rails::Rails(PortHistory& history, ThreadPool& openers, std::unique_ptr<Dialer> dialer,
             transport::Remote remote, const std::vector<PortPair>& pairs)
    : history_(&history),
      openers_(&openers),
      dialer_(std::move(dialer)),
      remote_(std::move(remote)) {
  for (const PortPair& pair : pairs) {
    Rail& rail = rails_.emplace_back(Rail{.pair = pair, .path = dialer_->path(pair)});
    rail.most_lanes =
        std::min<std::size_t>(rail.path.port->settings.queue_pairs, kMaxPairs / pairs.size());
  }
}

transport::LinkModel Rails::model() const {
  transport::LinkModel model = transport::kVerbsLink;
  model.scatter_entries = SendQueue::scatter_entries_on(rails_.front().path.device());
  int lanes = 0;
  for (const Rail& rail : rails_) {
    lanes += static_cast<int>(rail.most_lanes);
    model.scatter_entries = std::min<std::int64_t>(
        model.scatter_entries, SendQueue::scatter_entries_on(rail.path.device()));
  }
  model.window = std::max(model.window, kJobsForEachLane * lanes);
  return model;
}

bool Rails::healthy() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(lanes_, &Lane::healthy);
}

transport::JobId Rails::read(transport::Job job) {
  std::unique_lock lock(mutex_);
  const transport::JobId id = ++last_job_;
  const std::shared_ptr<Lane> lane = place(job);
  if (!lane) {
    waiting_.emplace(id, std::move(job));
    return id;
  }
  // Once the job has ended, another thread may destroy this.
  lock.unlock();
  lane->read(id, std::move(job));
  return id;
}

void Rails::cancel(transport::JobId id) {
  std::unique_lock lock(mutex_);
  if (const auto waiting = waiting_.extract(id)) {
    const Error cancelled = make_error(
        ErrorCode::Cancelled, "an RDMA transfer with {} ended: it was cancelled", dialer_->peer());
    lock.unlock();
    waiting.mapped().done({.error = cancelled});
    return;
  }
  const std::vector<std::shared_ptr<Lane>> lanes = lanes_;
  lock.unlock();
  for (const auto& lane : lanes) lane->cancel(id);
}

void Rails::close() {
  closed_.request_stop();
  std::vector<std::shared_ptr<Lane>> dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(lanes_);
}

std::shared_ptr<Lane> Rails::place(const transport::Job& job) {
  if (job.segments.empty()) return lanes_.front();
  const transport::Segment& segment = job.segments.front();
  const std::shared_ptr<Lane>& best = best_lane(segment);
  Rail* rail = rail_to_open(segment, *best);
  if (rail == nullptr) return best;
  if (!rail->worth_waiting) want_lane(*rail);
  const bool is_nearer =
      remoteness(segment, rail->path).from_gpus < remoteness(segment, *best).from_gpus;
  return is_nearer && rail->worth_waiting ? nullptr : best;
}

const std::shared_ptr<Lane>& Rails::best_lane(const transport::Segment& segment) const {
  // Equal lanes take turns.
  std::size_t best = last_job_ % lanes_.size();
  auto lowest = lane_cost(*lanes_[best], segment);
  for (std::size_t step = 1; step < lanes_.size(); ++step) {
    const std::size_t index = (last_job_ + step) % lanes_.size();
    if (const auto cost = lane_cost(*lanes_[index], segment); cost < lowest) {
      best = index;
      lowest = cost;
    }
  }
  return lanes_[best];
}

// A job has use for a rail that is nearer to its GPUs. If even the best lane's device is behind, it
// has use for any new lane that it would have preferred.
Rails::Rail* Rails::rail_to_open(const transport::Segment& segment, const Lane& best) {
  const Remoteness open = remoteness(segment, best);
  std::int64_t backlog = 0;
  for (const auto& lane : lanes_) {
    if (&lane->device() == &best.device()) backlog += lane->backlog_bytes();
  }
  const bool is_behind = backlog > kShortBacklog;
  if ((open.from_gpus == 0 && !is_behind) || !std::ranges::all_of(lanes_, &Lane::healthy)) {
    return nullptr;
  }
  Rail* chosen = nullptr;
  std::tuple<unsigned, bool, LaneCost> lowest;
  for (Rail& rail : rails_) {
    const Remoteness its = remoteness(segment, rail.path);
    const bool helps = its.from_gpus < open.from_gpus
                           ? rail.worth_waiting || may_open(rail)
                           : is_behind && lane_cost(its, 0) < lane_cost(open, best.backlog()) &&
                                 has_room(*rail.path.port) && may_open(rail);
    const std::tuple cost(its.from_gpus, !rail.worth_waiting,
                          lane_cost(its, rail.lanes + rail.wanted));
    if (helps && (chosen == nullptr || cost < lowest)) {
      chosen = &rail;
      lowest = cost;
    }
  }
  return chosen;
}

bool Rails::may_open(const Rail& rail) const {
  if (rail.retry_at > Clock::now()) return false;
  if (rail.lanes > 0) return rail.lanes + rail.wanted < rail.most_lanes;
  return rail.wanted == 0 && history_->standing(rail.path) != Standing::Resting;
}

void Rails::want_lane(Rail& rail) {
  if (!opening_) {
    // Without a thread, the open lanes do the work.
    attempt(
        [&] { opening_ = openers_->submit([self = shared_from_this()] { self->open_wanted(); }); });
    if (!opening_) return;
  }
  ++rail.wanted;
  rail.worth_waiting = rail.lanes == 0 && rail.retry_at == Clock::time_point() &&
                       history_->standing(rail.path) == Standing::Trusted;
}

void Rails::adopt(const Dialed& dialed) {
  std::vector<std::shared_ptr<Lane>> added;
  for (const auto& [pair, lane] : dialed.lanes) {
    ++std::ranges::find(rails_, pair, &Rail::pair)->lanes;
    added.push_back(lane);
  }
  for (Rail& rail : rails_) {
    const bool failed = dialed.failures.contains(rail.pair);
    if (failed) rail.retry_at = Clock::now() + kPauseAfterFailure;
    if (failed || rail.lanes > 0) rail.worth_waiting = false;
  }
  // Reconnecting makes the owner drop all its queue pairs, so the good lanes would go unanswered.
  for (const auto& lane : lanes_) lane->tie_to(added);
  lanes_.insert(lanes_.end(), added.begin(), added.end());
  for (const auto& lane : added) lane->tie_to(lanes_);
}

// Under the lock, so that a cancel finds each job either here or on a lane.
void Rails::place_waiting() {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    const std::shared_ptr<Lane> lane = place(entry->second);
    if (!lane) {
      ++entry;
      continue;
    }
    lane->read(entry->first, std::move(entry->second));
    entry = waiting_.erase(entry);
  }
}

void Rails::open_wanted() {
  for (auto pairs = take_wanted(); !pairs.empty(); pairs = take_wanted()) {
    std::optional<Dialed> dialed;
    try {
      dialed = dial(pairs);
      record(*dialed);
    } catch (...) {
      if (closed_.stop_requested()) return;
      log(LogLevel::Info,
          fmt::format("cannot open more rails to {}: {}", dialer_->peer(), current_error().what()));
    }
    const std::lock_guard lock(mutex_);
    if (closed_.stop_requested()) return;
    for (Rail& rail : rails_) {
      rail.wanted -= std::ranges::count(pairs, rail.pair);
      if (dialed) continue;
      // The fault is no rail's, and the others would meet it too.
      rail.wanted = 0;
      rail.worth_waiting = false;
      rail.retry_at = Clock::now() + kPauseAfterFailure;
    }
    if (dialed) adopt(*dialed);
    place_waiting();
  }
}

std::vector<PortPair> Rails::take_wanted() {
  const std::lock_guard lock(mutex_);
  std::vector<PortPair> pairs;
  while (pairs.empty()) {
    opening_ = !closed_.stop_requested() &&
               std::ranges::any_of(rails_, [](const Rail& rail) { return rail.wanted > 0; });
    if (!opening_) break;
    for (Rail& rail : rails_) {
      // Another channel may have found the port dead meanwhile, or be probing it.
      if (rail.wanted > 0 && rail.lanes == 0 && !history_->claim_probe(rail.path)) {
        rail.wanted = 0;
        rail.worth_waiting = false;
      }
      pairs.insert(pairs.end(), rail.wanted, rail.pair);
    }
    place_waiting();
  }
  return pairs;
}

Dialed Rails::dial(const std::vector<PortPair>& pairs) {
  const transport::Handshake handshake = [this](const Bytes& offer) {
    return remote_.late_handshake(offer, Deadline(kAnswerTimeout, closed_.get_token()));
  };
  const auto was_down = [&](const PortPair& pair) {
    return !compatible(dialer_->local_ports()[pair.local], dialer_->owner_ports()[pair.remote]);
  };
  if (std::ranges::any_of(pairs, was_down)) dialer_->refresh(handshake);
  RouteChecks routes;
  return dialer_->open(pairs, routes, handshake, kProbeTimeout,
                       Deadline(Seconds::max(), closed_.get_token()));
}

void Rails::record(const Dialed& dialed) const {
  for (const Rail& rail : rails_) {
    const auto failure = dialed.failures.find(rail.pair);
    if (failure != dialed.failures.end() && rail.lanes > 0) {
      log(LogLevel::Info, fmt::format("cannot add a queue pair to {} from {}: {}", dialer_->peer(),
                                      rail.path.local.name, failure->second));
    } else if (failure != dialed.failures.end()) {
      // Ports of one name are meant to be a rail. Other pairs fail on any rail fabric.
      const bool warns =
          history_->note_failure(rail.path) && rail.path.local.name == rail.path.remote.name;
      log(warns ? LogLevel::Warning : LogLevel::Info,
          fmt::format("reading {} without the rail {}: {}", dialer_->peer(), format_path(rail.path),
                      failure->second));
    } else if (std::ranges::count(dialed.lanes, rail.pair, &Dialed::Entry::pair) > 0) {
      history_->note_answer(rail.path);
      log(LogLevel::Debug,
          fmt::format("reading {} over {}", dialer_->peer(), format_path(rail.path)));
    }
  }
}

}  // namespace shardwire::verbs
