#include "datapath/transfer/transfer.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "datapath/reports.hpp"
#include "datapath/transfer/active_step.hpp"
#include "datapath/transfer/connecting.hpp"
#include "gpu/devices.hpp"

namespace shardwire::datapath {
namespace {

using transport::Recovery;
using transport::recovery_for;

constexpr int kMaxAttempts = 3;
/// With many sources, a full window of slots for each would only take memory and miss the caches.
/// These last 0.6 ms at 400 Gb/s.
constexpr std::int64_t kMostSlotted = 32;
constexpr Seconds kLongestWaitForSlots{0.25};
/// How often to look for a staging slot that another call has given back.
constexpr Seconds kStagingPoll{0.001};

struct BatchProgress {
  enum class State : std::uint8_t {
    Disconnected,  ///< At first, and after its link has failed. It connects once no step is left.
    Running,       ///< Each step that ends starts the next.
    AwaitingStaging,  ///< Running again once a staging slot is free.
    Dropped,          ///< For good: the caller has replaced its owner.
  };

  explicit BatchProgress(PeerBatch& of) : batch(&of), cutter(of) {}

  PeerBatch* batch;
  StepCutter cutter;
  State state = State::Disconnected;
  int active_steps = 0;
  int failures = 0;
  Backoff backoff{Seconds(0.005), Seconds(0.1)};
  Clock::time_point waiting_since;  ///< When a step last began or ended.
  std::int64_t useful_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t most_staging_bytes = 0;
  std::map<std::pair<std::string_view, std::string_view>, Traffic>
      traffic;  ///< By transport and method.
};
using State = BatchProgress::State;

struct Launched {
  BatchProgress* progress;
  std::unique_ptr<ActiveStep> active;
};

class Transfer : Immovable {
 public:
  Transfer(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
           const Failover& failover)
      : data_path_(data_path), deadline_(deadline), failover_(failover) {
    for (PeerBatch* batch : batches) {
      batches_.emplace_back(*batch);
      total_bytes_ += batch->useful_bytes();
    }
    context_.large = total_bytes_ >= kLargerThanCaches;
  }

  /// Drains: this outranks every deadline.
  ~Transfer() {
    abandon(nullptr);
    while (!active_.empty()) active_.erase(context_.events->pop_uninterruptibly().step);
    try {
      if (last_step_ > 0 && !flushed_) flush_gpus();
    } catch (const Error& error) {
      log(LogLevel::Warning, error.what());
    }
  }

  [[nodiscard]] bool touched() const { return context_.touched; }

  void connect_all() {
    std::vector<PeerBatch*> batches;
    batches.reserve(batches_.size());
    for (const BatchProgress& progress : batches_) batches.push_back(progress.batch);
    const auto failures = bind_side_by_side(batches, failover_.silence_limit, deadline_);
    for (std::size_t i = 0; i < batches.size(); ++i) {
      // An owner's further batches are not waited for again.
      const auto replaced = replaced_.find(batches[i]->owner().id);
      if (replaced != replaced_.end() && fail_over(batches_[i], SourceFailure(replaced->second)))
        continue;
      connect(batches_[i], failures[i]);
    }
  }

  Report run(const Progress& on_progress) {
    connect_all();
    deadline_.check("before the first read");
    const auto started = Clock::now();
    for (BatchProgress& progress : batches_) fill(progress);
    while (!active_.empty() || !starved_.empty()) {
      const Seconds period = active_.empty() ? kStagingPoll : check_period_;
      auto event = context_.events->try_pop(deadline_.within(period));
      // Every earlier event has been handled by then, however far behind this thread is.
      const auto handled_until = event ? event->at : Clock::now();
      // If none of those with a slot gets on they may be frozen, and must not hide that others are.
      if (!event && handled_until - std::max(started, last_event_) >= kLongestWaitForSlots)
        most_slotted_ = INT64_MAX;
      if (event) handle(std::move(*event));
      resume_starved();
      if (on_progress && done_bytes_ != reported_bytes_) on_progress(done_bytes_, total_bytes_);
      reported_bytes_ = done_bytes_;
      if (done_bytes_ < total_bytes_) check_deadline();
      check_silences(handled_until);
    }
    flush_gpus();
    flushed_ = true;
    return report(started);
  }

 private:
  /// The loop that reconnects. It leaves the batch dropped, or ready to run from its start.
  void connect(BatchProgress& progress, std::exception_ptr first_failure = nullptr) {
    const auto bind = [&](const Deadline& deadline) {
      if (first_failure) std::rethrow_exception(std::exchange(first_failure, nullptr));
      progress.batch->bind(deadline);
    };
    while (progress.state == State::Disconnected) {
      if (progress.failures > 0) deadline_.sleep(progress.backoff.next());
      try {
        if (ask_owner(progress, bind)) progress.state = State::Running;
      } catch (const Error& error) {
        // A new connection can help only where an old one has died unnoticed.
        const std::shared_ptr<Peer>& peer = progress.batch->peer();
        if (!peer || !peer->lost() || !peer->was_reached()) progress.failures = kMaxAttempts;
        recover(progress, {error});
      }
    }
    forget_progress(progress);
    if (progress.state == State::Running) {
      // The report does not name a way that was given up before it moved a byte.
      std::erase_if(progress.traffic, [](const auto& way) { return way.second.wire_bytes == 0; });
    }
    progress.batch->digests().clear();
    progress.cutter = StepCutter(*progress.batch);
  }

  /// Leaves the batch disconnected or dropped, or throws.
  void recover(BatchProgress& progress, const transport::Outcome& outcome) {
    const Error& error = outcome.error.value();
    if (!outcome.bystander) ++progress.failures;
    if (recovery_for(error) == Recovery::Reconnect && progress.failures < kMaxAttempts) {
      log(LogLevel::Debug, fmt::format("reconnecting after: {}", error.what()));
      progress.state = State::Disconnected;
      abandon(&progress);
    } else if (!fail_over(progress, {error})) {
      throw Error(error);
    }
  }

  bool fail_over(BatchProgress& progress, const SourceFailure& failure) {
    if (!failover_.replaces || !failover_.replaces(*progress.batch, failure)) return false;
    replaced_.try_emplace(progress.batch->owner().id, failure);
    progress.state = State::Dropped;
    forget_progress(progress);
    total_bytes_ -= progress.batch->useful_bytes();
    abandon(&progress);
    return true;
  }

  bool fail_over_silent(BatchProgress& progress) {
    progress.waiting_since = Clock::now();
    return fail_over(progress, data_path_.health().mark_stalled(*progress.batch->peer(),
                                                                failover_.silence_limit));
  }

  /// Runs a step that blocks until the owner answers. False if the batch is dropped instead.
  bool ask_owner(BatchProgress& progress, const std::function<void(const Deadline&)>& step) {
    try {
      step(deadline_.within(failover_.silence_limit));
      return true;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Timeout || deadline_.expired()) throw;
    }
    if (fail_over_silent(progress)) return false;
    step(deadline_);
    return true;
  }

  void check_silences(Clock::time_point until) {
    if (!failover_.replaces || until - checked_until_ < check_period_) return;
    checked_until_ = until;
    for (BatchProgress& progress : batches_) {
      if (progress.active_steps == 0 || progress.state == State::Dropped) continue;
      Peer& peer = *progress.batch->peer();
      const Seconds quiet = peer.quiet_for(progress.waiting_since, last_event_, until);
      if (quiet >= failover_.silence_limit) {
        fail_over_silent(progress);
      } else if (quiet >= failover_.silence_limit / 2 && last_event_ > until - quiet / 2) {
        // Others have sent meanwhile, so it may only be waiting for its share of the link.
        peer.ping();
      }
    }
  }

  /// What a NIC has written to a GPU may still be on its way there.
  void flush_gpus() const {
    std::set<Device> written;
    for (const BatchProgress& progress : batches_) {
      for (const Way& way : progress.batch->ways()) {
        const Device lands_on = way.route.staged ? way.slots.reader : way.device;
        if (lands_on.is_gpu() && !way.model.gpu_kernel) written.insert(lands_on);
      }
    }
    for (const Device device : written) gpu::flush_remote_writes(device);
  }

  void check_deadline() const {
    if (!deadline_.expired()) {
      deadline_.check({});
      return;
    }
    const auto slow = std::ranges::find_if(batches_, [](const BatchProgress& progress) {
      return progress.state != State::Dropped &&
             progress.useful_bytes < progress.batch->useful_bytes();
    });
    const char* doing = slow->batch->flow() == Flow::Write ? "writing to" : "reading from";
    deadline_.fail_timeout(fmt::format("{} {}", doing, slow->batch->owner().label()));
  }

  void forget_progress(BatchProgress& progress) {
    done_bytes_ -= std::exchange(progress.useful_bytes, 0);
    for (auto& [way, traffic] : progress.traffic) traffic.useful_bytes = 0;
  }

  /// In turn, until one finds no slot.
  void resume_starved() {
    while (!starved_.empty()) {
      BatchProgress& progress = *starved_.front();
      starved_.pop_front();
      if (progress.state != State::AwaitingStaging) continue;
      progress.state = State::Running;
      fill(progress);
      if (progress.state == State::AwaitingStaging) return;
    }
  }

  void fill(BatchProgress& progress) {
    while (progress.state == State::Running) {
      const Way* next = progress.cutter.upcoming();
      if (next == nullptr) return;
      const bool slotted = next->route.uses_slot();
      const std::int64_t share = std::max<std::int64_t>(kMostSlotted / std::ssize(batches_), 1);
      if (progress.active_steps >= next->model.window ||
          (slotted && progress.active_steps >= share))
        return;
      StagingPool::Slot staging;
      const bool has_room = !slotted || slotted_ < most_slotted_;
      try {
        if (has_room && next->route.staged)
          staging = data_path_.staging().try_take(next->slots.reader);
      } catch (const Error& error) {
        if (!next->slots.reader.is_gpu() || !is_transport_failure(error)) throw;
        progress.batch->avoid_gpu_slots(error);
        recover(progress, {Error(ErrorCode::PeerLost, error.what()), true});
        if (progress.active_steps == 0) connect(progress);
        continue;
      }
      if (!has_room || (next->route.staged && !staging)) {
        progress.state = State::AwaitingStaging;
        starved_.push_back(&progress);
        return;
      }
      launch(progress, std::move(staging));
    }
  }

  void launch(BatchProgress& progress, StagingPool::Slot staging) {
    const std::uint64_t id = ++last_step_;
    auto made = std::make_unique<ActiveStep>(context_, id, *progress.batch, progress.cutter.next(),
                                             std::move(staging));
    ActiveStep& active =
        *active_.emplace(id, Launched{&progress, std::move(made)}).first->second.active;
    if (active.step().way->route.uses_slot()) ++slotted_;
    if (progress.active_steps++ == 0) progress.waiting_since = Clock::now();
    progress.staging_bytes += active.staging_bytes();
    progress.most_staging_bytes = std::max(progress.most_staging_bytes, progress.staging_bytes);
    staging_bytes_ += active.staging_bytes();
    most_staging_bytes_ = std::max(most_staging_bytes_, staging_bytes_);
    active.start();
  }

  void handle(StepEvent event) {
    const std::uint64_t id = event.step;
    const auto entry = active_.find(id);
    if (entry == active_.end()) return;
    ActiveStep& active = *entry->second.active;
    BatchProgress& progress = *entry->second.progress;
    const ActiveStep::Stage ended = active.end_stage();
    last_event_ = progress.waiting_since = Clock::now();
    const bool draining = progress.state == State::Disconnected || progress.state == State::Dropped;
    if (!draining && !event.outcome.error) {
      const Way& way = *active.step().way;
      if (!active.advance(ended, std::move(event),
                          progress.traffic[{way.link->transport->name(), way.route.name()}],
                          [&](const auto& step) { return ask_owner(progress, step); })) {
        return;
      }
      progress.useful_bytes += active.step().useful_bytes;
      done_bytes_ += active.step().useful_bytes;
      finish(id);
    } else {
      if (!draining && event.outcome.needs_staging) {
        const Error reason = event.outcome.error.value();
        progress.batch->stage_more(*active.step().way->link->transport, reason);
        event.outcome = {.error = Error(ErrorCode::PeerLost, reason.what()), .bystander = true};
      }
      finish(id);
      if (!draining) recover(progress, event.outcome);
      if (progress.active_steps == 0) connect(progress);
    }
    fill(progress);
  }

  void finish(std::uint64_t id) {
    const auto ended = active_.extract(id);
    const auto& [progress, active] = ended.mapped();
    --progress->active_steps;
    if (active->step().way->route.uses_slot()) --slotted_;
    progress->staging_bytes -= active->staging_bytes();
    staging_bytes_ -= active->staging_bytes();
  }

  /// Ends the steps of one batch, or of all. Those that can still write stay until their event.
  void abandon(const BatchProgress* progress) {
    std::vector<std::uint64_t> idle;
    for (const auto& [id, launched] : active_) {
      if (progress != nullptr && launched.progress != progress) continue;
      if (launched.active->cancel()) idle.push_back(id);
    }
    for (const std::uint64_t id : idle) finish(id);
  }

  Report report(Clock::time_point started) {
    Report total = empty_report();
    for (BatchProgress& progress : batches_) {
      for (auto& [way, traffic] : progress.traffic) {
        traffic.transport = way.first;
        traffic.method = way.second;
        if (way.second != to_string(Method::Direct)) {
          traffic.staging_bytes = progress.most_staging_bytes;
        }
        add_source(total,
                   {traffic, progress.batch->owner().address, progress.waiting_since - started});
      }
    }
    total.staging_bytes = most_staging_bytes_;
    name_slowest_source(total);
    return total;
  }

  DataPath& data_path_;
  const Deadline& deadline_;
  const Failover& failover_;
  Seconds check_period_ = std::min(failover_.silence_limit / 4, SourceHealth::kCheckPeriod);
  Clock::time_point checked_until_ = Clock::now();
  Clock::time_point last_event_;
  std::deque<BatchProgress> batches_;
  std::deque<BatchProgress*> starved_;
  std::map<VolumeId, SourceFailure> replaced_;
  StepContext context_{data_path_};
  std::unordered_map<std::uint64_t, Launched> active_;
  std::uint64_t last_step_ = 0;
  std::int64_t slotted_ = 0;  ///< Steps that use a slot at either end.
  std::int64_t most_slotted_ = kMostSlotted;
  bool flushed_ = false;
  std::int64_t total_bytes_ = 0;
  std::int64_t done_bytes_ = 0;
  std::int64_t reported_bytes_ = 0;
  std::int64_t staging_bytes_ = 0;
  std::int64_t most_staging_bytes_ = 0;
};

}  // namespace

void connect(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
             const Failover& failover) {
  Transfer(data_path, batches, deadline, failover).connect_all();
}

Report transfer(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
                const Progress& on_progress, const Failover& failover) {
  const Hold until_drained = on_release([&] {
    for (PeerBatch* batch : batches) batch->rest();
  });
  Transfer transfer(data_path, batches, deadline, failover);
  try {
    return transfer.run(on_progress);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), transfer.touched());
  }
}

}  // namespace shardwire::datapath
