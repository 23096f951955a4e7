#include "verbs/rails.hpp"

#include <algorithm>
#include <functional>

#include "core/concurrency/backoff.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "verbs/handshake/timeouts.hpp"
#include "verbs/routes.hpp"

namespace shardwire::verbs {
namespace {

constexpr Backoff kPausesForKeys{Seconds(0.001), Seconds(0.1)};

/// For a job with a message, which is all in host memory. Only a device that has failed lacks any.
bool has_keys_for(const Lane& lane, const transport::Job& job, Clock::time_point started) {
  const RequestRules& rules = lane.rules();
  const auto& message = static_cast<const PinnedMemory&>(*job.message.value().memory);
  return message.keyed(rules.local_device) == Keyed::Yes &&
         (job.segments.empty() ||
          Reach(job, started).keyed(rules.local_device, rules.remote_device) == Keyed::Yes);
}

}  // namespace

std::shared_ptr<Rails> Rails::create(const Shared& shared, std::unique_ptr<Dialer> dialer,
                                     transport::Remote remote, const std::vector<PortPair>& matched,
                                     const Dialed& first) {
  auto made = std::make_shared<Rails>(shared, std::move(dialer), std::move(remote), matched);
  made->rails_.record(first, made->dialer_->peer());
  const std::lock_guard lock(made->mutex_);
  made->rails_.adopt({}, first, made->dialer_->ports());
  made->rails_.want_doubted();
  if (made->rails_.wants_lanes()) made->start_errands();
  return made;
}

Rails::Rails(const Shared& shared, std::unique_ptr<Dialer> dialer, transport::Remote remote,
             const std::vector<PortPair>& matched)
    : shared_(shared),
      dialer_(std::move(dialer)),
      remote_(std::move(remote)),
      rails_(*shared.history, dialer_->ports(), matched) {}

transport::LinkModel Rails::model() const {
  const std::lock_guard lock(mutex_);
  return rails_.model();
}

bool Rails::healthy() const {
  const std::lock_guard lock(mutex_);
  return rails_.healthy();
}

transport::JobId Rails::read(transport::Job job) {
  std::unique_lock lock(mutex_);
  const transport::JobId id = ++last_job_;
  const Clock::time_point started = Clock::now();
  Placed placed = place(job, started);
  if (!placed.lane && !placed.end) {
    job.polled = false;  // It would miss a `stop_polling`.
    waiting_.emplace(id, Waiting{std::move(job), started});
    return id;
  }
  // Once the job has ended, another thread may destroy this.
  lock.unlock();
  if (placed.end) {
    job.done(std::move(*placed.end));
  } else {
    placed.lane->read(id, std::move(job));
  }
  return id;
}

void Rails::cancel(transport::JobId id) {
  std::unique_lock lock(mutex_);
  if (const auto waiting = waiting_.extract(id)) {
    const Error cancelled = make_error(
        ErrorCode::Cancelled, "an RDMA transfer with {} ended: it was cancelled", dialer_->peer());
    lock.unlock();
    waiting.mapped().job.done({.error = cancelled});
    return;
  }
  const std::vector<std::shared_ptr<Lane>> lanes = rails_.lanes();
  lock.unlock();
  for (const auto& lane : lanes) lane->cancel(id);
}

bool Rails::takes_messages() const {
  const std::lock_guard lock(mutex_);
  return rails_.lanes().front()->takes_messages();
}

void Rails::for_each_lane(void (Lane::*call)()) {
  std::unique_lock lock(mutex_);
  // NOLINTNEXTLINE(modernize-loop-convert): the list may change while it is unlocked.
  for (std::size_t i = 0; i < rails_.lanes().size(); ++i) {
    const std::shared_ptr<Lane> lane = rails_.lanes()[i];
    lock.unlock();
    std::invoke(call, *lane);
    lock.lock();
  }
}

void Rails::close() {
  closed_.request_stop();
  std::vector<std::shared_ptr<Lane>> dropped;
  const std::lock_guard lock(mutex_);
  dropped = rails_.take_lanes();
}

Rails::Placed Rails::place(const transport::Job& job, Clock::time_point started) {
  if (job.message && !has_keys_for(*rails_.lanes().front(), job, started)) {
    rails_.lanes().front()->abandon("its device registers no memory");
  }
  if (job.segments.empty() || job.message) return {rails_.lanes().front()};
  const Reach reach(job, started);
  if (!rails_.healthy()) {
    if (auto lane = rails_.best_lane(reach, Keyed::Yes, Keyed::Yes)) return {std::move(lane)};
    const Error lost = make_error(ErrorCode::PeerLost, "a rail to {} has failed", dialer_->peer());
    return {.end = {{.error = lost, .bystander = true}}};
  }
  const auto [chosen, waits] = choose(reach);
  const bool is_served = (waits || rails_.wants_lanes()) && start_errands();
  if (chosen || (waits && is_served)) return {chosen};
  // Without a thread, the open lanes do the work.
  if (auto lane = rails_.best_lane(reach, Keyed::Yes, Keyed::Yes)) return {std::move(lane)};
  const Error unreached = make_error(
      ErrorCode::Unsupported, "no rail to {} has NICs that reach the memory at both of its ends",
      dialer_->peer());
  return {.end = {{.error = unreached, .needs_staging = true}}};
}

Rails::Choice Rails::choose(const Reach& reach) {
  auto best = silence_.holds_at(Clock::now()) ? lane_without_owner(reach) : nullptr;
  const bool may_wait = !best;
  if (!best) best = rails_.best_lane(reach, Keyed::OnRequest, Keyed::OnRequest);
  if (rails_.want_lanes(reach, best.get(), wanted_keys_) && may_wait) return {.waits = true};
  if (!best) return {};
  const RequestRules& devices = best->rules();
  // The owner is asked only for keys that this end is sure to use.
  if (reach.local_keyed(devices.local_device) != Keyed::Yes) {
    reach.request_local_keys(devices.local_device, wanted_keys_);
  } else if (reach.owner_keyed(devices.remote_device) != Keyed::Yes) {
    reach.request_owner_keys(devices.remote_device, wanted_keys_);
  } else {
    return {std::move(best)};
  }
  return {.waits = true};
}

std::shared_ptr<Lane> Rails::lane_without_owner(const Reach& reach) {
  return rails_.best_lane(reach, Keyed::OnRequest, Keyed::Yes);
}

bool Rails::start_errands() {
  if (at_work_) return true;
  attempt([&] {
    at_work_ = shared_.openers->submit([self = shared_from_this()] { self->run_errands(); });
  });
  if (!at_work_) rails_.give_up(false);
  return at_work_;
}

// Under the lock, so that a cancel finds each job either here or on a lane.
void Rails::place_waiting() {
  for (auto entry = waiting_.begin(); entry != waiting_.end();) {
    auto& [job, started] = entry->second;
    Placed placed = place(job, started);
    if (placed.lane) {
      placed.lane->read(entry->first, std::move(job));
    } else if (placed.end) {
      job.done(std::move(*placed.end));
    } else {
      ++entry;
      continue;
    }
    entry = waiting_.erase(entry);
  }
}

// A job that was cancelled may have taken its memory with it, so keys reach only those that wait.
void Rails::take_keys(const std::vector<KeyRequest>& asked, const std::vector<KeyReply>& replies) {
  std::erase_if(waiting_, [&](const auto& entry) {
    const transport::Job& job = entry.second.job;
    for (const transport::Segment& segment : job.segments) {
      const auto& source = static_cast<const PeerMemory&>(*segment.source);
      for (std::size_t i = 0; i < asked.size(); ++i) {
        if (asked[i].region != source.keys().id || replies[i].is_pending) continue;
        if (replies[i].is_gone) {
          job.done({make_error(ErrorCode::VersionRevoked, "{} no longer publishes that memory",
                               dialer_->peer())});
          return true;
        }
        source.settle(asked[i].device, replies[i].chunks);
      }
    }
    return false;
  });
}

void Rails::take_failure(const Errand& errand, const Error& error) {
  const bool is_refusal = transport::is_transport_failure(error);
  rails_.give_up(is_refusal);
  if (is_refusal) {
    take_keys(errand.owner_keys, std::vector<KeyReply>(errand.owner_keys.size()));
    return;
  }
  silence_.renew();
  // Those that cannot go on without the owner wait for it in a new connection, by their deadlines.
  std::erase_if(waiting_, [&](const auto& entry) {
    if (lane_without_owner(Reach(entry.second.job, entry.second.started))) return false;
    rails_.lanes().front()->abandon("the owner did not open another rail");
    entry.second.job.done({make_error(ErrorCode::PeerLost, "cannot open a rail to {}: {}",
                                      dialer_->peer(), error.what())});
    return true;
  });
}

void Rails::run_errands() {
  while (const std::optional<Errand> errand = take_errand()) {
    try {
      run(*errand);
    } catch (...) {
      if (closed_.stop_requested()) return;
      const Error error = current_error();
      log(LogLevel::Info,
          fmt::format("cannot open more rails to {}: {}", dialer_->peer(), error.what()));
      const std::lock_guard lock(mutex_);
      if (!closed_.stop_requested()) take_failure(*errand, error);
    }
  }
}

std::optional<Rails::Errand> Rails::take_errand() {
  const std::lock_guard lock(mutex_);
  while (!closed_.stop_requested()) {
    // The jobs that still lack keys ask again.
    wanted_keys_ = {};
    place_waiting();
    // Another thread may settle a job's keys between two looks at them, and leave nothing wanted.
    if (!rails_.wants_lanes() && waiting_.empty()) break;
    Errand errand{.local_keys = {wanted_keys_.local.begin(), wanted_keys_.local.end()},
                  .owner_keys = {wanted_keys_.owner.begin(), wanted_keys_.owner.end()}};
    if (errand.owner_keys.size() > kMaxKeyRequests) errand.owner_keys.resize(kMaxKeyRequests);
    // Keys go first and alone, since a probe may take long to fail.
    if (!wanted_keys_.empty()) return errand;
    errand.pairs = rails_.take_wanted();
    if (!errand.pairs.empty()) return errand;
  }
  at_work_ = false;
  return std::nullopt;
}

void Rails::run(const Errand& errand) {
  for (const KeyRequest& request : errand.local_keys) shared_.gpu_direct->add_keys(request);
  if (!errand.owner_keys.empty()) fetch_keys(errand.owner_keys);
  if (errand.pairs.empty()) return;
  const transport::Handshake handshake = handshake_within(timeouts().answer);
  const auto was_down = [&](const PortPair& pair) { return !dialer_->ports().compatible(pair); };
  if (std::ranges::any_of(errand.pairs, was_down)) dialer_->refresh(handshake);
  RouteChecks routes;
  const Dialed dialed = dialer_->open(errand.pairs, routes, handshake, timeouts().probe,
                                      Deadline(Seconds::max(), closed_.get_token()));
  rails_.record(dialed, dialer_->peer());
  const std::lock_guard lock(mutex_);
  if (closed_.stop_requested()) return;
  if (!dialed.lanes.empty()) silence_.lift();
  rails_.adopt(errand.pairs, dialed, dialer_->ports());
}

void Rails::fetch_keys(std::vector<KeyRequest> keys) {
  const Deadline deadline(timeouts().keys, closed_.get_token());
  Backoff pauses = kPausesForKeys;
  while (true) {
    const auto replies = dialer_->ask_keys(keys, handshake_within(deadline.remaining()));
    {
      const std::lock_guard lock(mutex_);
      silence_.lift();
      take_keys(keys, replies);
    }
    std::vector<KeyRequest> pending;
    for (std::size_t i = 0; i < keys.size(); ++i) {
      if (replies[i].is_pending) pending.push_back(keys[i]);
    }
    if (pending.empty()) return;
    keys = std::move(pending);
    deadline.sleep(pauses.next());
    deadline.check("waiting for the owner to register GPU memory");
  }
}

transport::Handshake Rails::handshake_within(Seconds limit) const {
  return [this, limit](const Bytes& offer) {
    return remote_.late_handshake(offer, Deadline(limit, closed_.get_token()));
  };
}

}  // namespace shardwire::verbs
