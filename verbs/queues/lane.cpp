#include "verbs/queues/lane.hpp"

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "layout/copies.hpp"

namespace shardwire::verbs {
namespace {

/// How long a cancelled job's requests may take before all jobs of its lane are given up for it.
constexpr std::chrono::milliseconds kCancelGrace{100};
/// How long a flush may take before the queue pair is destroyed instead.
constexpr std::chrono::seconds kDrainTimeout{1};
/// Longer requests gain nothing on a NIC, and make Soft-RoCE drop its own packets.
constexpr std::int64_t kMaxRequestBytes = kMiB;
constexpr std::size_t kMostSpareTasks = 128;

}  // namespace

std::shared_ptr<Lane> Lane::create(Poller& poller, const Port& port, std::string peer) {
  auto lane = std::make_shared<Lane>(port, std::move(peer));
  poller.watch(lane);
  return lane;
}

Lane::Lane(const Port& port, std::string peer)
    : device_(port.device),
      busy_lanes_(port.busy_lanes.get()),
      peer_(std::move(peer)),
      queue_(port, static_cast<Watcher*>(this)) {}

Lane::~Lane() {
  stop_watching();
}

template <class Change>
void Lane::update(Change change) {
  Tasks ended;
  std::vector<std::weak_ptr<Lane>> to_break;
  {
    const std::lock_guard lock(mutex_);
    change();
    post_more();
    if (!is_armed_ && !is_polled_) {
      take_completions(true);
      post_more();
    }
    retire(ended);
    for (const Task& task : ended) backlog_bytes_ -= task.bytes;
    const bool was_busy = backlog_.exchange(waiting_.size() + running_.size()) > 0;
    if (was_busy != (backlog_ > 0)) *busy_lanes_ += was_busy ? -1 : 1;
    if (broken_ && queue_.drained()) to_break.swap(siblings_);
  }
  for (Task& task : ended) {
    task.outcome.segments = std::move(task.job.segments);
    std::exchange(task.job.done, nullptr)(std::move(task.outcome));
  }
  if (!ended.empty()) {
    const std::lock_guard lock(mutex_);
    if (spare_.size() < kMostSpareTasks) spare_.splice(spare_.end(), ended);
  }
  // Last, so that a caller with jobs on several lanes gets the error that was the cause first.
  for (const auto& sibling : to_break) {
    if (const auto lane = sibling.lock()) lane->on_sibling_failure();
  }
}

void Lane::connect(const Path& path, const QueueEnd& peer, bool takes_messages) {
  const std::lock_guard lock(mutex_);
  if (broken_) fail(ErrorCode::System, "{} has failed", device_->name());
  queue_.pair().connect(path, peer);
  const std::int64_t max_message = std::min(path.local.max_message, path.remote.max_message);
  rules_ = {.local_device = path.local.device,
            .remote_device = path.remote.device,
            .max_message = std::min(max_message, kMaxRequestBytes),
            .sink = device_->sink()};
  takes_messages_ = takes_messages;
  port_name_ = path.local.name;
  peer_port_name_ = path.remote.name;
}

void Lane::tie_to(const std::vector<std::shared_ptr<Lane>>& lanes) {
  update([&] {
    for (const auto& lane : lanes) {
      if (lane.get() != this) siblings_.push_back(lane);
    }
  });
}

void Lane::read(transport::JobId id, transport::Job job) {
  std::int64_t bytes = 0;
  for (const transport::Segment& segment : job.segments) bytes += layout::total_bytes(segment.copy);
  update([&] {
    backlog_bytes_ += bytes;
    taken_bytes_ += bytes;
    is_polled_ = job.polled && !broken_ && (is_polled_ || backlog_ == 0);
    Tasks& tasks = job.segments.empty() && !job.message ? withdrawn_ : waiting_;
    if (spare_.empty()) spare_.emplace_back();
    spare_.front() = {.id = id,
                      .job = std::move(job),
                      .bytes = bytes,
                      .outcome = {.nic = port_name_, .peer_nic = peer_port_name_}};
    tasks.splice(tasks.end(), spare_, spare_.begin());
  });
}

void Lane::cancel(transport::JobId id) {
  update([&] {
    const Error cancelled = error(ErrorCode::Cancelled, "it was cancelled");
    if (const auto task = std::ranges::find(waiting_, id, &Task::id); task != waiting_.end()) {
      task->outcome.error = cancelled;
      withdrawn_.splice(withdrawn_.end(), waiting_, task);
      return;
    }
    const auto task = std::ranges::find(running_, id, &Task::id);
    if (task == running_.end() || task->outcome.error) return;
    if (!task->fully_posted) unroller_.reset();
    task->outcome.error = cancelled;
    if (task->fully_posted && task->job.message) {
      task->outcome.error =
          error(ErrorCode::PeerLost, "it was cancelled, but its message may arrive");
    }
    is_polled_ = false;
    task->grace_end = Clock::now() + kCancelGrace;
    set_alarm(*task->grace_end);
  });
}

void Lane::abandon(const std::string& reason) {
  update([&] { mark_broken(reason, false); });
}

void Lane::poll() {
  if (backlog_ > 0) update([&] { take_completions(false); });
}

void Lane::stop_polling() {
  if (backlog_ > 0) update([&] { is_polled_ = false; });
}

void Lane::on_completions() {
  update([&] {
    is_armed_ = false;
    take_completions(!is_polled_);
  });
}

void Lane::on_alarm() {
  update([&] {
    take_completions(true);
    const auto now = Clock::now();
    const auto overdue = [&](const Task& task) {
      return task.grace_end && *task.grace_end <= now && task.last_request > queue_.succeeded();
    };
    if (broken_) {
      if (!queue_.drained() && drain_end_ <= now) force_drain();
    } else if (std::ranges::any_of(running_, overdue)) {
      mark_broken("another transfer on its queue pair was cancelled", true);
    }
  });
}

void Lane::on_fatal_event(ibv_event_type event) {
  update([&] {
    take_completions(true);
    const std::string reason =
        fmt::format("the device reports: {}", driver().event_type_str(event));
    mark_broken(reason, false);
    // Another lane of the device may have got the event first, and broken this one as a bystander.
    if (event == IBV_EVENT_DEVICE_FATAL) broken_ = {.error = error(ErrorCode::PeerLost, reason)};
    if (event == IBV_EVENT_CQ_ERR) force_drain();
  });
}

void Lane::on_sibling_failure() {
  update([&] {
    siblings_.clear();  // The lane that failed tells them all.
    mark_broken("another rail to the peer failed", true);
  });
}

void Lane::take_completions(bool arm) {
  is_armed_ = is_armed_ || arm;
  const SendQueue::Polled polled = queue_.poll(arm);
  if (polled.first_failure && !broken_) fail_request(*polled.first_failure);
  if (polled.queue_broke) {
    mark_broken("its completion queue has failed", false);
    force_drain();
  }
}

void Lane::post_more() {
  while (!broken_ && queue_.has_room()) {
    if (!unroller_) {
      if (waiting_.empty()) return;
      running_.splice(running_.end(), waiting_, waiting_.begin());
      unroller_.emplace(running_.back().job, rules_);
    }
    Task& task = running_.back();
    const std::uint64_t before = queue_.posted();
    const int number = queue_.post_batch(*unroller_);
    task.last_request = queue_.posted();
    task.outcome.operations += task.last_request - before;
    if (number != 0) {
      task.outcome.error = error(ErrorCode::System, "cannot post a request: " + errno_text(number));
      mark_broken("another transfer on its queue pair could not be posted", true);
    } else if (unroller_->done()) {
      task.fully_posted = true;
      unroller_.reset();
    }
  }
}

void Lane::retire(Tasks& ended) {
  ended.splice(ended.end(), withdrawn_);
  while (!running_.empty()) {
    Task& task = running_.front();
    const bool wants_more = !task.fully_posted && !task.grace_end;
    if (wants_more || task.last_request > queue_.succeeded()) break;
    // A cancel that came too late to save anything changes nothing.
    if (task.fully_posted) task.outcome.error.reset();
    ended.splice(ended.end(), running_, running_.begin());
  }
  if (!broken_ || !queue_.drained()) return;
  running_.splice(running_.end(), waiting_);
  for (Task& task : running_) {
    if (task.outcome.error) continue;
    task.outcome.error = broken_->error;
    task.outcome.bystander = broken_->bystander;
  }
  ended.splice(ended.end(), running_);
}

void Lane::fail_request(const SendQueue::Failure& failure) {
  const std::string status = driver().wc_status_str(failure.status);
  const auto failed = std::ranges::find_if(
      running_, [&](const Task& task) { return task.last_request >= failure.request; });
  const bool revoked = failure.status == IBV_WC_REM_ACCESS_ERR;
  const bool local = failure.status == IBV_WC_LOC_PROT_ERR || failure.status == IBV_WC_LOC_LEN_ERR;
  if (failed == running_.end() || !(revoked || local)) {
    mark_broken(fmt::format("the peer or the link is gone ({})", status), false);
    return;
  }
  failed->outcome.error =
      revoked ? error(ErrorCode::VersionRevoked,
                      fmt::format("the owner no longer publishes that memory ({})", status))
              : error(ErrorCode::System,
                      fmt::format("the device cannot reach the local memory ({})", status));
  mark_broken("another transfer on its queue pair failed", true);
}

void Lane::mark_broken(const std::string& reason, bool bystanders) {
  if (broken_) return;
  broken_ = {.error = error(ErrorCode::PeerLost, reason), .bystander = bystanders};
  healthy_ = false;
  is_polled_ = false;
  unroller_.reset();
  if (!queue_.flush()) {
    force_drain();
  } else if (!queue_.drained()) {
    drain_end_ = Clock::now() + kDrainTimeout;
    set_alarm(drain_end_);
  }
}

void Lane::force_drain() {
  if (queue_.destroy()) return;
  // No job may end while the device can still write, however long that takes.
  drain_end_ = Clock::now() + kDrainTimeout;
  set_alarm(drain_end_);
}

Error Lane::error(ErrorCode code, std::string_view reason) const {
  return make_error(code, "an RDMA transfer with {} through {} ended: {}", peer_, device_->name(),
                    reason);
}

}  // namespace shardwire::verbs
