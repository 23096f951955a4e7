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
  std::uint64_t flight = 0;
  transport::Outcome outcome;
  std::unique_ptr<BorrowedSlot> borrowed;
  std::vector<std::uint64_t> digests;
};

/// One batch's progress.
struct Lane {
  explicit Lane(Batch& lane_batch) : batch(&lane_batch), cutter(lane_batch) {}

  Batch* batch;
  StepCutter cutter;
  int flights = 0;
  int failures = 0;
  bool restarting = false;  ///< Its link failed, and its flights are ending.
  bool starved = false;     ///< It waits for a staging slot.
  bool dropped = false;     ///< The transfer goes on without it.
  std::int64_t useful_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t most_staging_bytes = 0;
  std::deque<SourceTraffic> traffic;
};

/// A step on its way.
struct Flight {
  /// A flight that is Idle waits for the owner to pack, or for the driver: it writes nothing.
  enum class Stage : std::uint8_t { Idle, Reading, Checking, Unpacking };

  std::uint64_t id = 0;
  Lane* lane = nullptr;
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
  Transfer(Endpoint& endpoint, std::span<Batch* const> batches, const Deadline& deadline,
           const Triage& triage)
      : endpoint_(endpoint), deadline_(deadline), triage_(triage) {
    for (Batch* batch : batches) {
      lanes_.emplace_back(*batch);
      total_bytes_ += batch->useful_bytes();
    }
  }

  /// Drains: this outranks every deadline.
  ~Transfer() {
    abandon(nullptr);
    while (!flights_.empty()) flights_.erase(events_->pop_uninterruptibly().flight);
    try {
      if (touched_ && !flushed_) flush_gpus();
    } catch (const Error& error) {
      log(LogLevel::Warning, error.what());
    }
    for (const Lane& lane : lanes_) lane.batch->rest();
  }

  [[nodiscard]] bool touched() const { return touched_; }

  Report run(const Progress& progress) {
    for (Lane& lane : lanes_) bind(lane);
    deadline_.check("before the first read");
    for (Lane& lane : lanes_) start(lane);
    while (!flights_.empty() || !starved_.empty()) {
      if (auto event = next_event()) handle(std::move(*event));
      for (Lane* lane : std::exchange(starved_, {})) {
        lane->starved = false;
        fill(*lane);
      }
      if (progress && done_bytes_ != reported_bytes_) progress(done_bytes_, total_bytes_);
      reported_bytes_ = done_bytes_;
      if (done_bytes_ < total_bytes_) check_deadline();
    }
    flush_gpus();
    flushed_ = true;
    return report();
  }

 private:
  std::optional<Event> next_event() {
    if (flights_.empty()) return events_->try_pop(deadline_.within(kStagingPoll));
    if (!triage_.drops) return events_->try_pop(deadline_);
    auto event = events_->try_pop(deadline_.within(triage_.silence_limit));
    if (event || deadline_.expired()) return event;
    for (Lane& lane : lanes_) {
      if (lane.flights > 0) gives_up(lane, triage_.silence_of(lane.batch->owner()));
    }
    return {};
  }

  bool gives_up(Lane& lane, const Error& error) {
    if (!lane.dropped && triage_.drops && triage_.drops(*lane.batch, error)) drop(lane);
    return lane.dropped;
  }

  void drop(Lane& lane) {
    lane.dropped = lane.restarting = true;
    forget_progress(lane);
    total_bytes_ -= lane.batch->useful_bytes();
    abandon(&lane);
  }

  void bind(Lane& lane) {
    const auto step = [&](const Deadline& limit) { lane.batch->bind(limit); };
    if (!triage_.survives(*lane.batch, deadline_, step)) drop(lane);
  }

  /// What a NIC has written to a GPU may still be on its way there.
  void flush_gpus() const {
    std::set<Device> written;
    for (const Lane& lane : lanes_) {
      for (const Batch::Bound& bound : lane.batch->bound()) {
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
    const auto slow = std::ranges::find_if(lanes_, [](const Lane& lane) {
      return !lane.dropped && lane.useful_bytes < lane.batch->useful_bytes();
    });
    const char* doing = slow->batch->flow() == Flow::Write ? "writing to" : "reading from";
    deadline_.fail_timeout(fmt::format("{} the volume at {}", doing, slow->batch->owner().address));
  }

  void forget_progress(Lane& lane) {
    done_bytes_ -= std::exchange(lane.useful_bytes, 0);
    for (SourceTraffic& traffic : lane.traffic) traffic.useful_bytes = 0;
  }

  void start(Lane& lane) {
    if (lane.dropped) return;
    forget_progress(lane);
    std::ranges::fill(lane.batch->digests(), 0);
    lane.cutter = StepCutter(*lane.batch);
    lane.restarting = false;
    fill(lane);
  }

  void fill(Lane& lane) {
    if (lane.dropped) return;
    while (const Batch::Bound* next = lane.cutter.upcoming()) {
      if (lane.restarting || lane.starved || lane.flights >= next->model->window) return;
      StagingPool::Slot staging;
      if (next->route.staged) {
        staging = endpoint_.staging().try_take();
        lane.starved = !staging;
        if (lane.starved) {
          starved_.push_back(&lane);
          return;
        }
      }
      launch({.id = ++last_flight_,
              .lane = &lane,
              .step = lane.cutter.next(),
              .staging = std::move(staging)});
    }
  }

  void launch(Flight fresh) {
    Flight& flight = flights_.emplace(fresh.id, std::move(fresh)).first->second;
    Lane& lane = *flight.lane;
    ++lane.flights;
    lane.staging_bytes += flight.staging_bytes();
    lane.most_staging_bytes = std::max(lane.most_staging_bytes, lane.staging_bytes);
    staging_bytes_ += flight.staging_bytes();
    most_staging_bytes_ = std::max(most_staging_bytes_, staging_bytes_);
    if (uses_owner_slot(flight.step.way())) {
      request_pack(flight);
    } else {
      or_fall_back(flight, [&] { read_data(flight); });
    }
  }

  /// Staging is registered on first use, so a transport can refuse it in the middle of a batch.
  void or_fall_back(Flight& flight, const std::function<void()>& start_stage) {
    try {
      start_stage();
    } catch (const Error& error) {
      if (!is_transport_failure(error)) throw;
      flight.lane->batch->avoid(*flight.step.way().link->transport, error);
      events_->push({flight.id, {Error(ErrorCode::PeerLost, error.what()), true}});
    }
  }

  void request_pack(Flight& flight) {
    const std::shared_ptr<Peer>& peer = flight.lane->batch->peer();
    peer->call(
        wire::Verb::Pack, flight.step.pack_request(),
        [events = events_, id = flight.id, owner = std::weak_ptr(peer)](const net::Reply& reply) {
          Event event{.flight = id};
          try {
            event.borrowed =
                std::make_unique<BorrowedSlot>(owner, net::decode<wire::SlotT>(reply.body()));
          } catch (const Error& error) {
            event.outcome.error = error;
          }
          events->push(std::move(event));
        });
  }

  static void import_borrowed(Flight& flight, const Deadline& deadline) {
    const RegionId region = flight.borrowed->slot().region;
    const Import import =
        flight.lane->batch->peer()->import(*flight.step.way().link, {&region, 1}, deadline).front();
    if (import.refusal) throw Error(*import.refusal);
    if (import.memory->size() < kMiB) invalid("the owner's staging slot is too small");
    flight.packed = import.memory;
  }

  void submit(Flight& flight, Flight::Stage stage, std::vector<transport::Segment> segments) {
    const Batch::Bound& way = flight.step.way();
    flight.job = way.link->channel->read(
        {.segments = std::move(segments),
         .gather = way.route.method == Method::Pack && way.model->owner_gathers,
         .large = total_bytes_ >= kLargerThanCaches && !flight.staging,
         .write = flight.lane->batch->flow() == Flow::Write,
         .done = [events = events_, id = flight.id](transport::Outcome outcome) {
           events->push({.flight = id, .outcome = std::move(outcome)});
         }});
    flight.stage = stage;
  }

  void read_data(Flight& flight) {
    transport::Transport& transport = *flight.step.way().link->transport;
    const auto* staging = flight.staging ? flight.staging->registration(transport) : nullptr;
    touched_ = touched_ || staging == nullptr;
    submit(flight, Flight::Stage::Reading, flight.step.segments(flight.packed.get(), staging));
  }

  void read_generation(Flight& flight) {
    flight.generation = endpoint_.scratch().allocate(kGenerationBytes);
    const auto* word = flight.generation.region->registration(*flight.step.way().link->transport);
    submit(flight, Flight::Stage::Checking,
           {{flight.packed.get(), word, {kSlotBytes, flight.generation.offset, kGenerationBytes}}});
  }

  void unpack(Flight& flight) {
    const Batch& batch = *flight.lane->batch;
    touched_ = touched_ || batch.items()[flight.step.way().item].destination;
    const auto post =
        flight.step.way().device.is_gpu() ? &net::Reactor::post_blocking : &net::Reactor::post;
    std::invoke(post, *endpoint_.network().reactor,
                [events = events_, &flight, &batch, large = total_bytes_ >= kLargerThanCaches] {
                  Event event{.flight = flight.id};
                  try {
                    event.digests = flight.step.unpack(batch, *flight.staging, large);
                  } catch (...) {
                    event.outcome.error = current_error();
                  }
                  events->push(std::move(event));
                });
    flight.stage = Flight::Stage::Unpacking;
  }

  void handle(Event event) {
    const auto entry = flights_.find(event.flight);
    if (entry == flights_.end()) return;
    Flight& flight = entry->second;
    Lane& lane = *flight.lane;
    const Flight::Stage ended = std::exchange(flight.stage, Flight::Stage::Idle);
    if (!event.outcome.error && !lane.restarting) {
      if (!advance(flight, ended, std::move(event))) return;
      land(flight);
      fill(lane);
      return;
    }
    land(flight);
    if (!lane.restarting) begin_restart(lane, event.outcome);
    if (lane.flights > 0 || lane.dropped) return;
    deadline_.sleep(kFirstBackoff * lane.failures);
    bind(lane);
    start(lane);
  }

  /// Starts the flight's next stage. Returns true if there is none.
  bool advance(Flight& flight, Flight::Stage ended, Event event) {
    SourceTraffic& traffic = traffic_of(flight);
    if (ended == Flight::Stage::Idle) {
      flight.borrowed = std::move(event.borrowed);
      const auto step = [&](const Deadline& limit) {
        or_fall_back(flight, [&] {
          import_borrowed(flight, limit);
          read_data(flight);
        });
      };
      if (!triage_.survives(*flight.lane->batch, deadline_, step)) drop(*flight.lane);
      return false;
    }
    if (ended == Flight::Stage::Reading) {
      traffic.wire_bytes += flight.step.wire_bytes;
      traffic.operations += event.outcome.operations;
      if (flight.borrowed) {
        or_fall_back(flight, [&] { read_generation(flight); });
        return false;
      }
    }
    if (ended == Flight::Stage::Checking) {
      const std::uint64_t lent = std::exchange(flight.borrowed, nullptr)->slot().generation;
      if (std::memcmp(flight.generation.data(), &lent, sizeof lent) != 0) {
        request_pack(flight);
        return false;
      }
    }
    if (flight.staging && ended != Flight::Stage::Unpacking) {
      unpack(flight);
      return false;
    }
    for (std::size_t i = 0; i < event.digests.size(); ++i) {
      flight.lane->batch->digests()[flight.step.pieces[i].bound->item] += event.digests[i];
    }
    traffic.useful_bytes += flight.step.useful_bytes;
    flight.lane->useful_bytes += flight.step.useful_bytes;
    done_bytes_ += flight.step.useful_bytes;
    return true;
  }

  void land(const Flight& flight) {
    --flight.lane->flights;
    flight.lane->staging_bytes -= flight.staging_bytes();
    staging_bytes_ -= flight.staging_bytes();
    const std::uint64_t id = flight.id;
    flights_.erase(id);
  }

  void begin_restart(Lane& lane, const transport::Outcome& outcome) {
    const Error error = outcome.error.value_or(Error(ErrorCode::System, "a read failed"));
    if (!outcome.bystander) ++lane.failures;
    if (error.code() != ErrorCode::PeerLost || lane.failures >= kMaxAttempts) {
      if (gives_up(lane, error)) return;
      throw Error(error);
    }
    log(LogLevel::Debug, fmt::format("reading again after: {}", error.what()));
    lane.restarting = true;
    abandon(&lane);
  }

  /// Ends the flights of one lane, or of all. Those that can still write stay until their event.
  void abandon(const Lane* lane) {
    std::vector<const Flight*> idle;
    for (const auto& [id, flight] : flights_) {
      if (lane != nullptr && flight.lane != lane) continue;
      if (flight.stage == Flight::Stage::Idle) {
        idle.push_back(&flight);
      } else if (flight.stage != Flight::Stage::Unpacking) {
        flight.step.way().link->channel->cancel(flight.job);
      }
    }
    for (const Flight* flight : idle) land(*flight);
  }

  static SourceTraffic& traffic_of(const Flight& flight) {
    const std::string_view transport = flight.step.way().link->transport->name();
    const std::string_view method = to_string(flight.step.way().route.method);
    for (SourceTraffic& traffic : flight.lane->traffic) {
      if (traffic.transport == transport && traffic.method == method) return traffic;
    }
    return flight.lane->traffic.emplace_back(SourceTraffic{
        {std::string(transport), std::string(method)}, flight.lane->batch->owner().address});
  }

  Report report() {
    Report total = empty_report();
    for (Lane& lane : lanes_) {
      for (SourceTraffic& traffic : lane.traffic) {
        if (traffic.method != "direct") traffic.staging_bytes = lane.most_staging_bytes;
        add_source(total, traffic);
      }
    }
    total.staging_bytes = most_staging_bytes_;
    return total;
  }

  Endpoint& endpoint_;
  const Deadline& deadline_;
  const Triage& triage_;
  std::deque<Lane> lanes_;
  std::vector<Lane*> starved_;
  std::shared_ptr<Mailbox<Event>> events_ = std::make_shared<Mailbox<Event>>();
  std::unordered_map<std::uint64_t, Flight> flights_;
  std::uint64_t last_flight_ = 0;
  bool touched_ = false;
  bool flushed_ = false;
  std::int64_t total_bytes_ = 0;
  std::int64_t done_bytes_ = 0;
  std::int64_t reported_bytes_ = 0;
  std::int64_t staging_bytes_ = 0;
  std::int64_t most_staging_bytes_ = 0;
};

}  // namespace

Report transfer(Endpoint& endpoint, std::span<Batch* const> batches, const Deadline& deadline,
                const Progress& progress, const Triage& triage) {
  Transfer transfer(endpoint, batches, deadline, triage);
  try {
    return transfer.run(progress);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), transfer.touched());
  }
}

}  // namespace shardwire::datapath
