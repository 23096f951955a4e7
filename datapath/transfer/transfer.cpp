#include "datapath/transfer/transfer.hpp"

#include <algorithm>
#include <cstring>
#include <deque>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "datapath/memory/generation.hpp"
#include "datapath/reports.hpp"
#include "datapath/transfer/step.hpp"
#include "gpu/devices.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::datapath {
namespace {

constexpr int kMaxAttempts = 3;
constexpr Seconds kFirstBackoff{0.005};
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
};

/// One batch's progress.
struct BatchProgress {
  explicit BatchProgress(PeerBatch& of) : batch(&of), cutter(of) {}

  PeerBatch* batch;
  StepCutter cutter;
  int active_steps = 0;
  int failures = 0;
  bool restarting = false;  ///< Its link failed, and its steps are ending.
  bool starved = false;     ///< It waits for a staging slot.
  bool dropped = false;     ///< The transfer goes on without it.
  std::int64_t useful_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t most_staging_bytes = 0;
  std::deque<SourceTraffic> traffic;
};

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
    return step.wire_bytes * ((staging ? 1 : 0) + (uses_owner_slot(step.way()) ? 1 : 0));
  }
};

class Transfer : Immovable {
 public:
  Transfer(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
           const Triage& triage)
      : data_path_(data_path), deadline_(deadline), triage_(triage) {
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
    for (const BatchProgress& progress : batches_) progress.batch->rest();
  }

  [[nodiscard]] bool touched() const { return touched_; }

  Report run(const Progress& on_progress) {
    for (BatchProgress& progress : batches_) bind(progress);
    deadline_.check("before the first read");
    for (BatchProgress& progress : batches_) start(progress);
    while (!active_.empty() || !starved_.empty()) {
      if (auto event = next_event()) handle(std::move(*event));
      for (BatchProgress* progress : std::exchange(starved_, {})) {
        progress->starved = false;
        fill(*progress);
      }
      if (on_progress && done_bytes_ != reported_bytes_) on_progress(done_bytes_, total_bytes_);
      reported_bytes_ = done_bytes_;
      if (done_bytes_ < total_bytes_) check_deadline();
    }
    flush_gpus();
    flushed_ = true;
    return report();
  }

 private:
  std::optional<Event> next_event() {
    if (active_.empty()) return events_->try_pop(deadline_.within(kStagingPoll));
    if (!triage_.drops) return events_->try_pop(deadline_);
    auto event = events_->try_pop(deadline_.within(triage_.silence_limit));
    if (event || deadline_.expired()) return event;
    for (BatchProgress& progress : batches_) {
      if (progress.active_steps > 0)
        gives_up(progress, triage_.silence_of(progress.batch->owner()));
    }
    return {};
  }

  bool gives_up(BatchProgress& progress, const Error& error) {
    if (!progress.dropped && triage_.drops && triage_.drops(*progress.batch, error)) drop(progress);
    return progress.dropped;
  }

  void drop(BatchProgress& progress) {
    progress.dropped = progress.restarting = true;
    forget_progress(progress);
    total_bytes_ -= progress.batch->useful_bytes();
    abandon(&progress);
  }

  void bind(BatchProgress& progress) {
    const auto step = [&](const Deadline& limit) { progress.batch->bind(limit); };
    if (!triage_.survives(*progress.batch, deadline_, step)) drop(progress);
  }

  /// What a NIC has written to a GPU may still be on its way there.
  void flush_gpus() const {
    std::set<Device> written;
    for (const BatchProgress& progress : batches_) {
      for (const PeerBatch::Bound& bound : progress.batch->bound()) {
        if (bound.device.is_gpu() && !bound.route.staged && !bound.model->gpu_kernel)
          written.insert(bound.device);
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
      return !progress.dropped && progress.useful_bytes < progress.batch->useful_bytes();
    });
    const char* doing = slow->batch->flow() == Flow::Write ? "writing to" : "reading from";
    deadline_.fail_timeout(fmt::format("{} the volume at {}", doing, slow->batch->owner().address));
  }

  void forget_progress(BatchProgress& progress) {
    done_bytes_ -= std::exchange(progress.useful_bytes, 0);
    for (SourceTraffic& traffic : progress.traffic) traffic.useful_bytes = 0;
  }

  void start(BatchProgress& progress) {
    if (progress.dropped) return;
    forget_progress(progress);
    std::ranges::fill(progress.batch->digests(), 0);
    progress.cutter = StepCutter(*progress.batch);
    progress.restarting = false;
    fill(progress);
  }

  void fill(BatchProgress& progress) {
    if (progress.dropped) return;
    while (const PeerBatch::Bound* next = progress.cutter.upcoming()) {
      if (progress.restarting || progress.starved || progress.active_steps >= next->model->window)
        return;
      StagingPool::Slot staging;
      if (next->route.staged) {
        staging = data_path_.staging().try_take();
        progress.starved = !staging;
        if (progress.starved) {
          starved_.push_back(&progress);
          return;
        }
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
    ++progress.active_steps;
    progress.staging_bytes += active.staging_bytes();
    progress.most_staging_bytes = std::max(progress.most_staging_bytes, progress.staging_bytes);
    staging_bytes_ += active.staging_bytes();
    most_staging_bytes_ = std::max(most_staging_bytes_, staging_bytes_);
    if (uses_owner_slot(active.step.way())) {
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
      if (!is_transport_failure(error)) throw;
      active.progress->batch->avoid(*active.step.way().link->transport, error);
      events_->push({active.id, {Error(ErrorCode::PeerLost, error.what()), true}});
    }
  }

  void request_pack(ActiveStep& active) {
    const std::shared_ptr<Peer>& peer = active.progress->batch->peer();
    peer->call(
        wire::Verb::Pack, active.step.pack_request(),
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
                              ->import(*active.step.way().link, {&region, 1}, deadline)
                              .front();
    if (import.refusal) throw Error(*import.refusal);
    if (import.memory->size() < kMiB) invalid("the owner's staging slot is too small");
    active.packed = import.memory;
  }

  void submit(ActiveStep& active, ActiveStep::Stage stage,
              std::vector<transport::Segment> segments) {
    const PeerBatch::Bound& way = active.step.way();
    active.job = way.link->channel->read(
        {.segments = std::move(segments),
         .gather = way.route.method == Method::Pack && way.model->owner_gathers,
         .large = total_bytes_ >= kLargerThanCaches && !active.staging,
         .write = active.progress->batch->flow() == Flow::Write,
         .done = [events = events_, id = active.id](transport::Outcome outcome) {
           events->push({.active = id, .outcome = std::move(outcome)});
         }});
    active.stage = stage;
  }

  void read_data(ActiveStep& active) {
    transport::Transport& transport = *active.step.way().link->transport;
    const auto* staging = active.staging ? active.staging->registration(transport) : nullptr;
    touched_ = touched_ || staging == nullptr;
    submit(active, ActiveStep::Stage::Reading, active.step.segments(active.packed.get(), staging));
  }

  void read_generation(ActiveStep& active) {
    active.generation = data_path_.scratch().allocate(kGenerationBytes);
    const auto* word = active.generation.region->registration(*active.step.way().link->transport);
    submit(active, ActiveStep::Stage::Checking,
           {{active.packed.get(), word, {kSlotBytes, active.generation.offset, kGenerationBytes}}});
  }

  void unpack(ActiveStep& active) {
    const PeerBatch& batch = *active.progress->batch;
    touched_ = touched_ || batch.items()[active.step.way().item].destination;
    const auto post =
        active.step.way().device.is_gpu() ? &net::Reactor::post_blocking : &net::Reactor::post;
    std::invoke(post, *data_path_.network().reactor,
                [events = events_, &active, &batch, large = total_bytes_ >= kLargerThanCaches] {
                  Event event{.active = active.id};
                  try {
                    event.digests = active.step.unpack(batch, *active.staging, large);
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
    if (!event.outcome.error && !progress.restarting) {
      if (!advance(active, ended, std::move(event))) return;
      land(active);
      fill(progress);
      return;
    }
    land(active);
    if (!progress.restarting) begin_restart(progress, event.outcome);
    if (progress.active_steps > 0 || progress.dropped) return;
    deadline_.sleep(kFirstBackoff * progress.failures);
    bind(progress);
    start(progress);
  }

  /// Starts the step's next stage. Returns true if there is none.
  bool advance(ActiveStep& active, ActiveStep::Stage ended, Event event) {
    SourceTraffic& traffic = traffic_of(active);
    if (ended == ActiveStep::Stage::Idle) {
      active.borrowed = std::move(event.borrowed);
      const auto step = [&](const Deadline& limit) {
        or_fall_back(active, [&] {
          import_borrowed(active, limit);
          read_data(active);
        });
      };
      if (!triage_.survives(*active.progress->batch, deadline_, step)) drop(*active.progress);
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
      active.progress->batch->digests()[active.step.items[i].bound->item] += event.digests[i];
    }
    traffic.useful_bytes += active.step.useful_bytes;
    active.progress->useful_bytes += active.step.useful_bytes;
    done_bytes_ += active.step.useful_bytes;
    return true;
  }

  void land(const ActiveStep& active) {
    --active.progress->active_steps;
    active.progress->staging_bytes -= active.staging_bytes();
    staging_bytes_ -= active.staging_bytes();
    const std::uint64_t id = active.id;
    active_.erase(id);
  }

  void begin_restart(BatchProgress& progress, const transport::Outcome& outcome) {
    const Error error = outcome.error.value_or(Error(ErrorCode::System, "a read failed"));
    if (!outcome.bystander) ++progress.failures;
    if (error.code() != ErrorCode::PeerLost || progress.failures >= kMaxAttempts) {
      if (gives_up(progress, error)) return;
      throw Error(error);
    }
    log(LogLevel::Debug, fmt::format("reading again after: {}", error.what()));
    progress.restarting = true;
    abandon(&progress);
  }

  /// Ends the steps of one lane, or of all. Those that can still write stay until their event.
  void abandon(const BatchProgress* progress) {
    std::vector<const ActiveStep*> idle;
    for (const auto& [id, active] : active_) {
      if (progress != nullptr && active.progress != progress) continue;
      if (active.stage == ActiveStep::Stage::Idle) {
        idle.push_back(&active);
      } else if (active.stage != ActiveStep::Stage::Unpacking) {
        active.step.way().link->channel->cancel(active.job);
      }
    }
    for (const ActiveStep* active : idle) land(*active);
  }

  static SourceTraffic& traffic_of(const ActiveStep& active) {
    const std::string_view transport = active.step.way().link->transport->name();
    const std::string_view method = to_string(active.step.way().route.method);
    for (SourceTraffic& traffic : active.progress->traffic) {
      if (traffic.transport == transport && traffic.method == method) return traffic;
    }
    return active.progress->traffic.emplace_back(SourceTraffic{
        {std::string(transport), std::string(method)}, active.progress->batch->owner().address});
  }

  Report report() {
    Report total = empty_report();
    for (BatchProgress& progress : batches_) {
      for (SourceTraffic& traffic : progress.traffic) {
        if (traffic.method != "direct") traffic.staging_bytes = progress.most_staging_bytes;
        add_source(total, traffic);
      }
    }
    total.staging_bytes = most_staging_bytes_;
    return total;
  }

  DataPath& data_path_;
  const Deadline& deadline_;
  const Triage& triage_;
  std::deque<BatchProgress> batches_;
  std::vector<BatchProgress*> starved_;
  std::shared_ptr<Mailbox<Event>> events_ = std::make_shared<Mailbox<Event>>();
  std::unordered_map<std::uint64_t, ActiveStep> active_;
  std::uint64_t last_step_ = 0;
  bool touched_ = false;
  bool flushed_ = false;
  std::int64_t total_bytes_ = 0;
  std::int64_t done_bytes_ = 0;
  std::int64_t reported_bytes_ = 0;
  std::int64_t staging_bytes_ = 0;
  std::int64_t most_staging_bytes_ = 0;
};

}  // namespace

Report transfer(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
                const Progress& on_progress, const Triage& triage) {
  Transfer transfer(data_path, batches, deadline, triage);
  try {
    return transfer.run(on_progress);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), transfer.touched());
  }
}

}  // namespace shardwire::datapath
