#include "datapath/transfer/transfer.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "datapath/memory/generation.hpp"
#include "datapath/reports.hpp"
#include "datapath/transfer/connecting.hpp"
#include "datapath/transfer/step.hpp"
#include "gpu/devices.hpp"
#include "net/rpc/message.hpp"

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

/// A slot that the owner has filled. It goes back when this is dropped, even if nobody looked.
class BorrowedSlot : Immovable {
 public:
  BorrowedSlot(std::weak_ptr<Peer> owner, const wire::SlotT& slot)
      : owner_(std::move(owner)), slot_(slot) {}
  ~BorrowedSlot() {
    if (const auto owner = owner_.lock())
      owner->notify(wire::Verb::ReleaseSlot, net::encode(slot_));
  }

  [[nodiscard]] const wire::SlotT& slot() const { return slot_; }

 private:
  std::weak_ptr<Peer> owner_;
  wire::SlotT slot_;
};

struct Event {
  std::uint64_t active = 0;
  transport::Outcome outcome;
  std::unique_ptr<BorrowedSlot> borrowed;
  std::vector<std::uint64_t> digests;
  Clock::time_point at = Clock::now();
};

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
  std::map<std::pair<std::string_view, Method>, Traffic> traffic;  ///< By transport and method.
};
using State = BatchProgress::State;

/// A step on its way.
struct ActiveStep {
  /// A step that is Idle waits for the owner to pack, or for the driver: it writes nothing.
  enum class Stage : std::uint8_t { Idle, Reading, Checking, Unpacking };

  std::uint64_t id = 0;
  BatchProgress* progress = nullptr;
  Step step;
  Stage stage = Stage::Idle;
  transport::JobId job = 0;
  StagingPool::Slot staging;
  std::unique_ptr<BorrowedSlot> borrowed;
  std::shared_ptr<transport::RemoteMemory> packed;
  Block generation;  ///< Where the borrowed slot's generation is read to.

  [[nodiscard]] std::int64_t staging_bytes() const {
    return step.wire_bytes * ((staging ? 1 : 0) + (step.way->route.owner_slot ? 1 : 0));
  }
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
  }

  /// Drains: this outranks every deadline.
  ~Transfer() {
    abandon(nullptr);
    while (!active_.empty()) active_.erase(events_->pop_uninterruptibly().active);
    try {
      if (touched_ && !flushed_) flush_gpus();
    } catch (const Error& error) {
      log(LogLevel::Warning, error.what());
    }
  }

  [[nodiscard]] bool touched() const { return touched_; }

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
      auto event = events_->try_pop(deadline_.within(period));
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
    return report();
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
        if (way.device.is_gpu() && !way.route.staged && !way.model.gpu_kernel)
          written.insert(way.device);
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
      if (has_room && next->route.staged) staging = data_path_.staging().try_take();
      if (!has_room || (next->route.staged && !staging)) {
        progress.state = State::AwaitingStaging;
        starved_.push_back(&progress);
        return;
      }
      launch({.id = ++last_step_,
              .progress = &progress,
              .step = progress.cutter.next(),
              .staging = std::move(staging)});
    }
  }

  void launch(ActiveStep fresh) {
    ActiveStep& active = active_.emplace(fresh.id, std::move(fresh)).first->second;
    BatchProgress& progress = *active.progress;
    if (active.step.way->route.uses_slot()) ++slotted_;
    if (progress.active_steps++ == 0) progress.waiting_since = Clock::now();
    progress.staging_bytes += active.staging_bytes();
    progress.most_staging_bytes = std::max(progress.most_staging_bytes, progress.staging_bytes);
    staging_bytes_ += active.staging_bytes();
    most_staging_bytes_ = std::max(most_staging_bytes_, staging_bytes_);
    if (active.step.way->route.owner_slot) {
      request_pack(active);
    } else {
      or_fall_back(active, [&] { read_data(active); });
    }
  }

  /// Staging is registered on first use, so a transport can refuse it in the middle of a batch.
  void or_fall_back(ActiveStep& active, const std::function<void()>& start_stage) {
    try {
      start_stage();
    } catch (const Error& error) {
      const bool falls_back = is_transport_failure(error);
      if (falls_back) active.progress->batch->avoid(*active.step.way->link->transport, error);
      events_->push(
          {active.id, {falls_back ? Error(ErrorCode::PeerLost, error.what()) : error, falls_back}});
    }
  }

  void request_pack(ActiveStep& active) {
    const std::shared_ptr<Peer>& peer = active.progress->batch->peer();
    peer->call(
        wire::Verb::Pack, active.step.pack_request(active.progress->batch->kept_lists()),
        [events = events_, id = active.id, owner = std::weak_ptr(peer)](const net::Reply& reply) {
          Event event{.active = id};
          try {
            event.borrowed =
                std::make_unique<BorrowedSlot>(owner, net::decode<wire::SlotT>(reply.body()));
          } catch (const Error& error) {
            event.outcome.error = error;
          }
          events->push(std::move(event));
        });
  }

  static void import_borrowed(ActiveStep& active, const Deadline& deadline) {
    const RegionId region = active.borrowed->slot().region;
    const Import import = active.progress->batch->peer()
                              ->import(*active.step.way->link, {&region, 1}, deadline)
                              .front();
    if (import.refusal) throw Error(*import.refusal);
    if (import.memory->size() < kMiB) invalid("the owner's staging slot is too small");
    active.packed = import.memory;
  }

  void submit(ActiveStep& active, ActiveStep::Stage stage,
              std::vector<transport::Segment> segments) {
    const Way& way = *active.step.way;
    active.job = way.link->channel->read(
        {.segments = std::move(segments),
         .gather = way.route.method == Method::Pack && !way.route.owner_slot,
         .large = total_bytes_ >= kLargerThanCaches && !active.staging,
         .write = active.progress->batch->flow() == Flow::Write,
         .done = [events = events_, id = active.id](transport::Outcome outcome) {
           events->push({.active = id, .outcome = std::move(outcome)});
         }});
    active.stage = stage;
  }

  void read_data(ActiveStep& active) {
    transport::Transport& transport = *active.step.way->link->transport;
    const auto* staging = active.staging ? active.staging->registration(transport) : nullptr;
    touched_ = touched_ || staging == nullptr;
    if (active.step.is_copied_in_place(active.packed.get())) {
      data_path_.network().reactor->post(
          [events = events_, &active, large = total_bytes_ >= kLargerThanCaches] {
            active.step.copy_in_place(active.packed.get(), large);
            events->push({active.id, {.operations = active.step.pieces.size()}});
          });
      active.stage = ActiveStep::Stage::Reading;
      return;
    }
    submit(active, ActiveStep::Stage::Reading, active.step.segments(active.packed.get(), staging));
  }

  void read_generation(ActiveStep& active) {
    active.generation = data_path_.scratch().allocate(kGenerationBytes);
    const auto* word = active.generation.region->registration(*active.step.way->link->transport);
    submit(active, ActiveStep::Stage::Checking,
           {{active.packed.get(), word, {kSlotBytes, active.generation.offset, kGenerationBytes}}});
  }

  void unpack(ActiveStep& active) {
    const ReadList& list = active.progress->batch->list();
    touched_ = touched_ || list.destination(*active.step.pieces.front().item).region;
    const auto post =
        active.step.way->device.is_gpu() ? &net::Reactor::post_blocking : &net::Reactor::post;
    std::invoke(post, *data_path_.network().reactor,
                [events = events_, &active, large = total_bytes_ >= kLargerThanCaches] {
                  Event event{.active = active.id};
                  try {
                    event.digests = active.step.unpack(*active.staging, large);
                  } catch (...) {
                    event.outcome.error = current_error();
                  }
                  events->push(std::move(event));
                });
    active.stage = ActiveStep::Stage::Unpacking;
  }

  void handle(Event event) {
    const auto entry = active_.find(event.active);
    if (entry == active_.end()) return;
    ActiveStep& active = entry->second;
    BatchProgress& progress = *active.progress;
    const ActiveStep::Stage ended = std::exchange(active.stage, ActiveStep::Stage::Idle);
    last_event_ = progress.waiting_since = Clock::now();
    const bool draining = progress.state == State::Disconnected || progress.state == State::Dropped;
    if (!draining && !event.outcome.error) {
      if (!advance(active, ended, std::move(event))) return;
      finish(active);
    } else {
      finish(active);
      if (!draining) recover(progress, event.outcome);
      if (progress.active_steps == 0) connect(progress);
    }
    fill(progress);
  }

  /// Starts the step's next stage. Returns true if there is none.
  bool advance(ActiveStep& active, ActiveStep::Stage ended, Event event) {
    const Way& way = *active.step.way;
    Traffic& traffic = active.progress->traffic[{way.link->transport->name(), way.route.method}];
    if (ended == ActiveStep::Stage::Idle) {
      active.borrowed = std::move(event.borrowed);
      if (active.borrowed->slot().list_is_kept) {
        active.progress->batch->kept_lists().steps.insert(active.step.number);
      }
      or_fall_back(active, [&] {
        if (ask_owner(*active.progress, std::bind_front(import_borrowed, std::ref(active))))
          read_data(active);
      });
      return false;
    }
    if (ended == ActiveStep::Stage::Reading) {
      traffic.wire_bytes += active.step.wire_bytes;
      traffic.operations += event.outcome.operations;
      if (active.borrowed) {
        or_fall_back(active, [&] { read_generation(active); });
        return false;
      }
    }
    if (ended == ActiveStep::Stage::Checking) {
      const std::uint64_t lent = std::exchange(active.borrowed, nullptr)->slot().generation;
      if (std::memcmp(active.generation.data(), &lent, sizeof lent) != 0) {
        request_pack(active);
        return false;
      }
    }
    if (active.staging && ended != ActiveStep::Stage::Unpacking) {
      unpack(active);
      return false;
    }
    for (std::size_t i = 0; i < event.digests.size(); ++i) {
      active.progress->batch->digests()[active.step.pieces[i].item->destination] +=
          event.digests[i];
    }
    traffic.useful_bytes += active.step.useful_bytes;
    active.progress->useful_bytes += active.step.useful_bytes;
    done_bytes_ += active.step.useful_bytes;
    return true;
  }

  void finish(const ActiveStep& active) {
    --active.progress->active_steps;
    if (active.step.way->route.uses_slot()) --slotted_;
    active.progress->staging_bytes -= active.staging_bytes();
    staging_bytes_ -= active.staging_bytes();
    const std::uint64_t id = active.id;
    active_.erase(id);
  }

  /// Ends the steps of one batch, or of all. Those that can still write stay until their event.
  void abandon(const BatchProgress* progress) {
    std::vector<const ActiveStep*> idle;
    for (const auto& [id, active] : active_) {
      if (progress != nullptr && active.progress != progress) continue;
      if (active.stage == ActiveStep::Stage::Idle) {
        idle.push_back(&active);
      } else if (active.stage != ActiveStep::Stage::Unpacking) {
        active.step.way->link->channel->cancel(active.job);
      }
    }
    for (const ActiveStep* active : idle) finish(*active);
  }

  Report report() {
    Report total = empty_report();
    for (BatchProgress& progress : batches_) {
      for (auto& [way, traffic] : progress.traffic) {
        traffic.transport = way.first;
        traffic.method = to_string(way.second);
        if (way.second != Method::Direct) traffic.staging_bytes = progress.most_staging_bytes;
        add_source(total, {traffic, progress.batch->owner().address});
      }
    }
    total.staging_bytes = most_staging_bytes_;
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
  std::shared_ptr<Mailbox<Event>> events_ = std::make_shared<Mailbox<Event>>();
  std::unordered_map<std::uint64_t, ActiveStep> active_;
  std::uint64_t last_step_ = 0;
  std::int64_t slotted_ = 0;  ///< Steps that use a slot at either end.
  std::int64_t most_slotted_ = kMostSlotted;
  bool touched_ = false;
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
