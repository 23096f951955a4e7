#include "verbs/rail_set.hpp"

#include <algorithm>
#include <chrono>
#include <optional>
#include <random>
#include <tuple>
#include <utility>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/random.hpp"
#include "verbs/queues/send_queue.hpp"

namespace shardwire::verbs {
namespace {

using Standing = PortHistory::Standing;
using Rail = RailSet::Rail;

constexpr int kJobsForEachLane = 2;
/// With no more than this to do, a device is done before another lane could be opened.
constexpr std::int64_t kShortBacklog = transport::kVerbsLink.job_bytes;
constexpr std::chrono::seconds kPauseAfterFailure{1};

using LaneCost = std::tuple<std::pair<Distance, Distance>, Keyed, std::size_t, unsigned>;

// A GPU's link is no faster than one NIC, so further NICs would only load the links between them.
// Host memory can feed them all: a far one takes a job once the near ones have twice its backlog.
LaneCost lane_cost(const Remoteness& way, Keyed keys, std::size_t backlog) {
  return {way.from_gpus(), keys, (backlog + 1) << way.far_hosts, way.far_hosts};
}

Remoteness lane_remoteness(const Reach& reach, const Lane& lane) {
  return reach.remoteness(lane.rules().local_device, lane.rules().remote_device);
}

/// Whether the lanes to all owners together leave some of the port's rate unused.
bool has_room(const Port& port) {
  return *port.busy_lanes < port.settings.queue_pairs;
}

/// The first of the cheapest rails that `fits`, or null.
template <class Cost, class Fits>
Rail* cheapest(std::vector<Rail>& rails, const Cost& cost, const Fits& fits) {
  Rail* chosen = nullptr;
  for (Rail& rail : rails) {
    if ((chosen == nullptr || cost(rail) < cost(*chosen)) && fits(rail)) chosen = &rail;
  }
  return chosen;
}

}  // namespace

RailSet::RailSet(PortHistory& history, Ports ports, const std::vector<PortPair>& matched)
    : history_(&history), ports_(std::move(ports)) {
  for (const PortPair& pair : matched) rails_.push_back({.pair = pair});
  for (const PortPair& pair : ports_.possible_pairs()) {
    if (std::ranges::count(matched, pair) == 0) rails_.push_back({.pair = pair, .is_cross = true});
  }
  for (Rail& rail : rails_) {
    rail.most_lanes = std::min<std::size_t>(ports_.port(rail.pair).settings.queue_pairs,
                                            kMaxPairs / matched.size());
  }
  // Among equal rails the first is opened, and that must not be the same one for all owners.
  std::minstd_rand random(random_id());
  const auto first_cross = rails_.begin() + std::ssize(matched);
  std::shuffle(rails_.begin(), first_cross, random);
  std::shuffle(first_cross, rails_.end(), random);
}

transport::LinkModel RailSet::model() const {
  transport::LinkModel model = transport::kVerbsLink;
  model.scatter_entries = INT64_MAX;
  int lanes = 0;
  for (const Rail& rail : rails_) {
    if (!rail.is_cross) lanes += static_cast<int>(rail.most_lanes);
    model.scatter_entries = std::min<std::int64_t>(
        model.scatter_entries, SendQueue::scatter_entries_on(*ports_.port(rail.pair).device));
  }
  model.window = std::max(model.window, kJobsForEachLane * lanes);
  return model;
}

bool RailSet::healthy() const {
  return std::ranges::all_of(lanes_, &Lane::healthy);
}

std::shared_ptr<Lane> RailSet::best_lane(const Reach& reach, Keyed local, Keyed owner) {
  const std::shared_ptr<Lane>* best = nullptr;
  std::pair<bool, LaneCost> lowest;
  // Equal lanes take turns.
  ++turn_;
  for (std::size_t step = 0; step < lanes_.size(); ++step) {
    const std::shared_ptr<Lane>& lane = lanes_[(turn_ + step) % lanes_.size()];
    const Keyed here = reach.local_keyed(lane->rules().local_device);
    const Keyed there = reach.owner_keyed(lane->rules().remote_device);
    if (here > local || there > owner) continue;
    const std::pair cost(!lane->healthy(), lane_cost(lane_remoteness(reach, *lane),
                                                     std::max(here, there), lane->backlog()));
    if (best == nullptr || cost < lowest) {
      best = &lane;
      lowest = cost;
    }
  }
  return best != nullptr ? *best : nullptr;
}

bool RailSet::want_lanes(const Reach& reach, const Lane* best, KeyRequests& keys) {
  const Nearest near = nearest(reach);
  // A rail in doubt is probed in the background, and the job goes on to the next nearest.
  while (Rail* rail = rail_nearer_to_gpus(reach, near, best)) {
    if (rail->worth_waiting) return true;
    // A far device may refuse the memory, and then a lane on it would be wasted.
    const std::uint32_t device = local_device(*rail);
    if (reach.local_distance(device) > near.local && is_promising(*rail) &&
        reach.local_keyed(device) == Keyed::OnRequest) {
      reach.request_local_keys(device, keys);
      return true;
    }
    want_lane(*rail);
  }
  if (best == nullptr) return false;
  Rail* rail = rail_nearer_to_hosts(reach, near, *best);
  if (rail == nullptr) rail = rail_for_backlog(reach, near, *best);
  if (rail != nullptr) want_lane(*rail);
  return false;
}

// Without a `best`, every rail that may get keys is nearer.
Rail* RailSet::rail_nearer_to_gpus(const Reach& reach, const Nearest& nearest, const Lane* best) {
  std::optional<Remoteness> open;
  if (best != nullptr) open = lane_remoteness(reach, *best);
  if (open && open->from_gpus() == std::pair(Distance{}, Distance{})) return nullptr;
  return cheapest(
      rails_,
      [&](const Rail& rail) { return std::pair(remoteness(reach, rail), !rail.worth_waiting); },
      [&](const Rail& rail) {
        if (open && remoteness(reach, rail).from_gpus() >= open->from_gpus()) return false;
        if (rail.lanes > 0 || keyed(reach, rail) == Keyed::Refused) return false;
        return rail.worth_waiting || (!is_needless(reach, nearest, rail) && may_open(rail));
      });
}

// Nobody waits for this one, so it takes an owner that has shown itself worth a queue pair.
Rail* RailSet::rail_nearer_to_hosts(const Reach& reach, const Nearest& nearest, const Lane& best) {
  Remoteness open = lane_remoteness(reach, best);
  if (open <= reach.remoteness(nearest.local, nearest.owner)) return nullptr;
  std::int64_t taken = 0;
  for (const auto& lane : lanes_) taken += lane->taken_bytes();
  if (taken <= kShortBacklog) return nullptr;
  for (const Rail& rail : rails_) {
    if ((rail.lanes > 0 || rail.worth_waiting) && keyed(reach, rail) == Keyed::Yes) {
      open = std::min(open, remoteness(reach, rail));
    }
  }
  return cheapest(
      rails_, [&](const Rail& rail) { return remoteness(reach, rail); },
      [&](const Rail& rail) {
        return remoteness(reach, rail) < open && rail.lanes == 0 &&
               keyed(reach, rail) == Keyed::Yes && !is_needless(reach, nearest, rail) &&
               may_open(rail);
      });
}

// If even the best lane's device is behind, a job has use for any lane that it would have
// preferred.
Rail* RailSet::rail_for_backlog(const Reach& reach, const Nearest& nearest, const Lane& best) {
  std::int64_t backlog = 0;
  for (const auto& lane : lanes_) {
    if (&lane->device() == &best.device()) backlog += lane->backlog_bytes();
  }
  if (backlog <= kShortBacklog) return nullptr;
  const auto open = lane_cost(lane_remoteness(reach, best), Keyed::Yes, best.backlog());
  return cheapest(
      rails_,
      [&](const Rail& rail) {
        return lane_cost(remoteness(reach, rail), Keyed::Yes, rail.lanes + rail.wanted);
      },
      [&](const Rail& rail) {
        return has_room(ports_.port(rail.pair)) &&
               lane_cost(remoteness(reach, rail), Keyed::Yes, 0) < open &&
               keyed(reach, rail) == Keyed::Yes && !is_needless(reach, nearest, rail) &&
               may_open(rail);
      });
}

// A cross rail is only for joining the nearest ports, and each of those needs but one. That keeps
// the queue pairs few, and the probes that isolated rails lose.
bool RailSet::is_needless(const Reach& reach, const Nearest& nearest, const Rail& rail) const {
  if (!rail.is_cross || rail.lanes > 0) return false;
  if (reach.local_distance(local_device(rail)) > nearest.local ||
      reach.owner_distance(owner_device(rail)) > nearest.owner) {
    return true;
  }
  const Remoteness its = remoteness(reach, rail);
  return std::ranges::any_of(rails_, [&](const Rail& other) {
    const bool shares_port =
        other.pair.local == rail.pair.local || other.pair.remote == rail.pair.remote;
    const bool serves =
        other.lanes > 0 || other.wanted > 0 || (!other.is_cross && !other.has_failed);
    return shares_port && serves && remoteness(reach, other) <= its &&
           keyed(reach, other) != Keyed::Refused;
  });
}

bool RailSet::may_open(const Rail& rail) const {
  if (lanes_.size() + wanted_ >= kMaxPairs) return false;
  if (rail.lanes + rail.wanted >= (rail.lanes > 0 ? rail.most_lanes : 1)) return false;
  return rail.retry_at <= Clock::now() &&
         (rail.lanes > 0 || history_->standing(path(rail)) != Standing::Resting);
}

bool RailSet::is_promising(const Rail& rail) const {
  return !rail.has_failed && history_->standing(path(rail)) == Standing::Trusted;
}

void RailSet::want_lane(Rail& rail) {
  ++rail.wanted;
  ++wanted_;
  rail.worth_waiting = rail.lanes == 0 && is_promising(rail);
}

void RailSet::drop_wanted(Rail& rail, std::uint32_t count) {
  rail.wanted -= count;
  wanted_ -= count;
  if (rail.wanted == 0) rail.worth_waiting = false;
}

void RailSet::want_doubted() {
  for (Rail& rail : rails_) {
    if (!rail.is_cross && history_->standing(path(rail)) == Standing::Due && may_open(rail)) {
      want_lane(rail);
    }
  }
}

std::vector<PortPair> RailSet::take_wanted() {
  std::vector<PortPair> pairs;
  for (Rail& rail : rails_) {
    // Another channel may have found the port dead meanwhile, or be probing it.
    if (rail.wanted > 0 && rail.lanes == 0 && !history_->claim_probe(path(rail))) {
      drop_wanted(rail, rail.wanted);
    }
    pairs.insert(pairs.end(), rail.wanted, rail.pair);
  }
  return pairs;
}

void RailSet::adopt(const std::vector<PortPair>& pairs, const Dialed& dialed, const Ports& ports) {
  ports_ = ports;
  std::vector<std::shared_ptr<Lane>> added;
  for (const auto& [pair, lane] : dialed.lanes) {
    ++std::ranges::find(rails_, pair, &Rail::pair)->lanes;
    added.push_back(lane);
  }
  for (Rail& rail : rails_) {
    drop_wanted(rail, std::ranges::count(pairs, rail.pair));
    if (!dialed.failures.contains(rail.pair)) continue;
    rail.has_failed = true;
    rail.retry_at = Clock::now() + kPauseAfterFailure;
  }
  // Reconnecting makes the owner drop all its queue pairs, so the good lanes would go unanswered.
  for (const auto& lane : lanes_) lane->tie_to(added);
  lanes_.insert(lanes_.end(), added.begin(), added.end());
  for (const auto& lane : added) lane->tie_to(lanes_);
}

void RailSet::give_up(bool as_failed) {
  for (Rail& rail : rails_) {
    rail.has_failed = rail.has_failed || (as_failed && rail.wanted > 0);
    drop_wanted(rail, rail.wanted);
    rail.retry_at = Clock::now() + kPauseAfterFailure;
  }
}

std::vector<std::shared_ptr<Lane>> RailSet::take_lanes() {
  return std::exchange(lanes_, {});
}

void RailSet::record(const Dialed& dialed, const std::string& peer) const {
  for (const Rail& rail : rails_) {
    const auto failure = dialed.failures.find(rail.pair);
    if (failure == dialed.failures.end()) {
      if (std::ranges::count(dialed.lanes, rail.pair, &Dialed::Entry::pair) == 0) continue;
      history_->note_answer(path(rail));
      log(LogLevel::Debug, fmt::format("reading {} over {}", peer, format_path(path(rail))));
      continue;
    }
    const Path way = path(rail);
    if (rail.lanes > 0) {
      log(LogLevel::Info, fmt::format("cannot add a queue pair to {} from {}: {}", peer,
                                      way.local.name, failure->second));
      continue;
    }
    // Ports of one name are meant to be a rail. Other pairs fail on any fabric that isolates rails.
    const bool warns = history_->note_failure(way) && way.local.name == way.remote.name;
    log(warns ? LogLevel::Warning : LogLevel::Info,
        fmt::format("reading {} without the rail {}: {}", peer, format_path(way), failure->second));
  }
}

Path RailSet::path(const Rail& rail) const {
  Path path = ports_.path(rail.pair);
  path.is_cross = rail.is_cross;
  return path;
}

std::uint32_t RailSet::local_device(const Rail& rail) const {
  return ports_.local[rail.pair.local].device;
}

std::uint32_t RailSet::owner_device(const Rail& rail) const {
  return ports_.owner[rail.pair.remote].device;
}

Remoteness RailSet::remoteness(const Reach& reach, const Rail& rail) const {
  return reach.remoteness(local_device(rail), owner_device(rail));
}

Keyed RailSet::keyed(const Reach& reach, const Rail& rail) const {
  return reach.keyed(local_device(rail), owner_device(rail));
}

RailSet::Nearest RailSet::nearest(const Reach& reach) const {
  Nearest nearest;
  for (const PortAddress& port : ports_.local) {
    if (!port.active || reach.local_keyed(port.device) == Keyed::Refused) continue;
    nearest.local = std::min(nearest.local, reach.local_distance(port.device));
  }
  for (const PortAddress& port : ports_.owner) {
    if (!port.active || reach.owner_keyed(port.device) == Keyed::Refused) continue;
    nearest.owner = std::min(nearest.owner, reach.owner_distance(port.device));
  }
  return nearest;
}

}  // namespace shardwire::verbs
