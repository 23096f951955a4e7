#include "endpoint/batch_core.hpp"

#include <algorithm>
#include <map>
#include <utility>

#include "core/checked.hpp"
#include "core/concurrency/task.hpp"
#include "gpu/streams.hpp"
#include "layout/copies.hpp"
#include "layout/overlap.hpp"
#include "layout/planning/merge.hpp"

namespace shardwire::endpoint {
namespace {

/// Entries may name one region twice, and two regions may cover the same memory.
void refuse_overlap(const std::vector<Pairing>& pairings, bool write) {
  std::map<std::uint64_t, std::vector<layout::Footprint>> by_address_space;
  for (const Pairing& pairing : pairings) {
    if (pairing.copies.empty()) continue;
    const auto [space, base] = write ? pairing.remote->place() : pairing.local.place();
    auto& written = by_address_space[space];
    for (const StridedCopy& copy : pairing.copies) {
      written.push_back({checked_add(base, copy.destination_offset), copy.run_length});
      for (const StridedCopy::Loop& loop : copy.loops) {
        written.back().shape.push_back(loop.count);
        written.back().strides.push_back(loop.destination_stride);
      }
    }
  }
  for (const auto& [space, written] : by_address_space) {
    if (std::ranges::any_of(written, layout::overlaps_itself) || layout::find_overlap(written)) {
      invalid("the copies write some bytes of their destination twice");
    }
  }
}

/// Callers that think in address lists give thousands of ranges that are really a few strides.
std::vector<StridedCopy> checked_and_merged(std::span<const StridedCopy> copies,
                                            std::int64_t source_size,
                                            std::int64_t destination_size) {
  std::vector<layout::PlannedCopy> planned;
  planned.reserve(copies.size());
  for (const StridedCopy& copy : copies) {
    layout::check_bounds(copy, layout::Side::Source, source_size);
    layout::check_bounds(copy, layout::Side::Destination, destination_size);
    if (layout::total_bytes(copy) > 0) planned.push_back({0, layout::simplify(copy)});
  }

  layout::merge_copies(planned);
  std::vector<StridedCopy> merged;
  merged.reserve(planned.size());
  for (layout::PlannedCopy& entry : planned) merged.push_back(std::move(entry.copy));
  return merged;
}

/// A post that waits for a thread. At its deadline it is run out of turn, and so times out.
class QueuedPost {
 public:
  QueuedPost(std::shared_ptr<BatchCore> batch, EndpointCore& core,
             const std::shared_ptr<Task>& task, const Deadline& deadline)
      : batch_(std::move(batch)),
        timer_(*core.data_path.network().reactor, deadline.remaining(),
               [threads = core.overdue_posts, task] { threads->submit([task] { task->run(); }); }) {
  }

 private:
  std::shared_ptr<BatchCore> batch_;
  net::Timer timer_;
};

}  // namespace

BatchCore::BatchCore(std::shared_ptr<EndpointCore> endpoint, const std::vector<Entry>& entries,
                     bool write, const PrepareOptions& options)
    : endpoint_(std::move(endpoint)), meter_(write ? endpoint_->writes : endpoint_->reads) {
  const auto start = Clock::now();
  const Inside inside(calls_);
  const Call call(endpoint_->calls, options.timeout);
  if (entries.empty()) invalid("a batch needs at least one pair of regions");
  Remotes remotes;
  for (const Entry& entry : entries) remotes.push_back(entry.remote);
  const datapath::PeerAddress peer = only_peer(remotes, endpoint_->data_path.address(), "batch");
  const std::vector<Pairing> pairings = pair_up(entries, write);
  refuse_overlap(pairings, write);
  {
    // Closing a region waits for its windows, so it must not have to wait for a slow peer too.
    const CallTracker::Ticket until_a_region_closes(calls_, call.stop_source());
    plan_ = (write ? plan_write : plan_read)(endpoint_->data_path, peer, pairings, options.method,
                                             call.deadline());
  }
  instant_ = plan_->is_instant();
  plan_time_ = Clock::now() - start;
  for (const Pairing& pairing : pairings) {
    followed_.emplace_back(pairing.local.closing, [this] { close(); });
  }
}

std::vector<Pairing> BatchCore::pair_up(const std::vector<Entry>& entries, bool write) {
  std::vector<Pairing> pairings;
  pairings.reserve(entries.size());
  for (const auto& [local, remote, copies] : entries) {
    if (&local->endpoint() != endpoint_.get()) invalid("a local region is of another endpoint");
    if (write) remote->check_writable();
    if (!write && local->constant()) invalid("cannot read into memory that is read-only");
    const Window window = local->window();
    const bool added = regions_.insert(local).second;
    if (added) calls_.follow(local->calls());
    if (added && window.memory) {
      if (const Device user = gpu::user_of(window.memory->data()); user.is_gpu())
        gpus_.insert(user);
      memories_.push_back(window.memory);
    }
    pairings.push_back({window, local->constant(), remote,
                        write ? checked_and_merged(copies, window.size, remote->size)
                              : checked_and_merged(copies, remote->size, window.size)});
  }
  return pairings;
}

Handle<Report> BatchCore::post(std::shared_ptr<BatchCore> self, PostOptions options) {
  const std::stop_source stop;
  const Deadline deadline(options.timeout, stop.get_token());
  {
    const CallTracker::Ticket still_open(self->calls_, stop);
  }
  const bool instant = self->instant_ && self->running_ == 0 && !options.notify;
  auto report = std::make_shared<Report>();
  const gpu::Events launched = gpu::record_events(self->gpus_, options.streams);
  // The ticket is taken only when the task begins, so that closing never waits for a free thread.
  auto task = make_process_bound<Task>(
      [batch = self, options = std::move(options), stop, deadline, report, launched] {
        const Inside inside(batch->calls_);
        std::optional<CallTracker::Ticket> ticket;
        try {
          ticket.emplace(batch->calls_, stop);
        } catch (const Error& error) {
          throw Error(ErrorCode::Cancelled, error.what());
        }
        *report = batch->carry_out(options, deadline, launched);
      },
      stop);
  EndpointCore& core = *self->endpoint_;
  Hold owner = self;
  if (instant || !core.posts.submit([task] { task->run(); })) {
    task->run();
  } else if (core.posts.is_backed_up()) {
    owner = make_process_bound<QueuedPost>(std::move(self), core, task, deadline);
  }
  return {std::move(owner), std::move(task), std::move(report)};
}

Report BatchCore::run(const PostOptions& options, const gpu::Events& launched) {
  const Call call(calls_, options.timeout);
  return carry_out(options, call.deadline(), launched);
}

Report BatchCore::carry_out(const PostOptions& options, const Deadline& deadline,
                            const gpu::Events& launched) {
  Report report = meter_.calls.measure([&] { return run_alone(options, deadline, launched); });
  meter_.add(report);
  return report;
}

Report BatchCore::run_alone(const PostOptions& options, const Deadline& deadline,
                            const gpu::Events& launched) {
  ++running_;
  const Hold counted = on_release([this] { --running_; });
  const TimedMutex::Lock alone(call_mutex_, deadline);
  instant_ = false;
  for (const auto& memory : memories_) refuse_stale(*memory);
  if (!gpus_.empty()) gpu::await_streams(gpus_, options.streams, deadline, launched);
  const auto start = Clock::now();
  Report report = plan_->run(options.notify, deadline);
  report.plan_seconds = std::exchange(plan_time_, {});
  report.transfer_seconds = Clock::now() - start;
  instant_ = plan_->is_instant();
  return report;
}

void BatchCore::close() {
  calls_.close([this] {
    plan_.reset();
    memories_.clear();
  });
}

}  // namespace shardwire::endpoint
