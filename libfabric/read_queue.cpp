#include "libfabric/read_queue.hpp"

#include <rdma/fi_rma.h>

#include <algorithm>
#include <utility>

#include "core/fail.hpp"

namespace shardwire::libfabric {
namespace {

/// How long a stopped job's reads get to finish, before the endpoint is closed to end them.
constexpr std::chrono::milliseconds kDrainLimit{200};
/// So that a silent owner cannot take up the whole endpoint.
constexpr int kMostReadsOfAJob = 32;
/// The tcp provider is slower with longer ones.
constexpr std::size_t kLongestRead = kMiB;
/// The part of an endpoint's depth that the probes of channels that have left may take up.
constexpr std::size_t kAbandonedShare = 8;

transport::Outcome cancelled() {
  return {Error(ErrorCode::Cancelled, "the transfer was cancelled")};
}

}  // namespace

transport::Outcome ChannelHealth::outcome() const {
  return broken_ ? outcome_ : lost("its connection has ended", false);
}

void ChannelHealth::when_broken(const std::function<void()>& hang_up) {
  const std::lock_guard lock(mutex_);
  hang_up_ = hang_up;
}

void ChannelHealth::fail(std::string_view reason, bool bystander) {
  const std::lock_guard lock(mutex_);
  if (!healthy()) return;
  if (hang_up_) hang_up_();
  outcome_ = lost(reason, bystander);
  broken_ = true;
}

transport::Outcome ChannelHealth::lost(std::string_view reason, bool bystander) const {
  return {make_error(ErrorCode::PeerLost, "lost {} over libfabric: {}", peer_, reason), bystander};
}

ReadQueue::ReadQueue(const Domain& domain)
    : longest_read_(static_cast<std::int64_t>(
          std::min<std::size_t>(domain.info().ep_attr->max_msg_size, kLongestRead))),
      endpoint_(std::make_unique<Endpoint>(domain)) {}

void ReadQueue::leave(const std::shared_ptr<ChannelHealth>& channel) {
  channels_.erase(channel);
  if (!endpoint_) return;
  const auto is_abandoned = [&](const ActiveJob& work) {
    return work.outstanding > 0 && !channels_.contains(work.channel);
  };
  const std::size_t abandoned =
      std::ranges::count_if(jobs_, is_abandoned) + std::ranges::count_if(unanswered_, is_abandoned);
  if (channels_.empty() || abandoned > endpoint_->depth() / kAbandonedShare) {
    close();
    return;
  }
  for (ActiveJob& work : jobs_) {
    if (work.channel == channel) stop(work, cancelled());
  }
  endpoint_->remove_unused();
}

void ReadQueue::add(QueuedJob job) {
  if (job.channel->healthy()) {
    jobs_.push_back({std::move(job)});
  } else {
    job.job.done(job.channel->outcome());
  }
}

void ReadQueue::cancel(const ChannelHealth* channel, transport::JobId id) {
  for (ActiveJob& work : jobs_) {
    if (work.channel.get() != channel || work.id != id) continue;
    stop(work, cancelled());
  }
}

bool ReadQueue::advance() {
  bool active = endpoint_->poll(
      [this](void* context, const std::string& failure) { complete(context, failure); });
  must_retry_ = false;
  bool overdue = false;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const auto work = next++;
    if (!work->stopped && !work->channel->healthy()) stop(*work, work->channel->outcome());
    if (work->is_probe && Clock::now() >= work->cancel_at) stop(*work, cancelled());
    active = post(*work) || active;
    if (work->outstanding == 0) {
      if (work->stopped || work->segment == work->targets.size()) end(work);
    } else if (work->stopped && work->is_probe) {
      // An owner that never answers its probe must not cost the others their channels.
      unanswered_.splice(unanswered_.end(), jobs_, work);
    } else if (work->stopped) {
      overdue = overdue || Clock::now() >= work->drain_by;
    }
  }
  if (overdue) close();
  return active || overdue;
}

void ReadQueue::end(std::list<ActiveJob>::iterator work) {
  transport::Outcome outcome = work->stopped.value_or(transport::Outcome{});
  outcome.operations = work->operations;
  outcome.nic = std::move(work->nic);
  outcome.peer_nic = std::move(work->peer_nic);
  work->job.done(std::move(outcome));
  const bool outlived_channel = work->is_probe && !channels_.contains(work->channel);
  jobs_.erase(work);
  if (outlived_channel) endpoint_->remove_unused();
}

bool ReadQueue::post(ActiveJob& work) {
  const std::uint64_t before = work.operations;
  while (!work.stopped && work.segment < work.targets.size() &&
         work.outstanding < kMostReadsOfAJob) {
    if (unused_.empty()) {
      if (operations_.size() == endpoint_->depth()) break;
      unused_.push_back(&operations_.emplace_back());
    }
    const transport::Segment& segment = work.job.segments[work.segment];
    const Target& target = work.targets[work.segment];
    layout::RunCursor& cursor = work.cursor ? *work.cursor : work.cursor.emplace(segment.copy);
    const std::int64_t length = std::min(cursor.length(), longest_read_);
    const ssize_t status =
        fi_read(endpoint_->get(), segment.destination->memory().data + cursor.destination_offset(),
                length, target.descriptor, *target.peer, target.address + cursor.source_offset(),
                target.key, unused_.back());
    if (status != 0) {
      must_retry_ = true;
      if (status != -FI_EAGAIN) fail_job(work, explain(status));
      break;
    }
    unused_.back()->work = &work;
    unused_.pop_back();
    ++work.outstanding;
    ++work.operations;
    cursor.advance(length);
    if (!cursor.done()) continue;
    work.cursor.reset();
    ++work.segment;
  }
  return work.operations != before;
}

void ReadQueue::complete(void* context, const std::string& failure) {
  // A provider also reports failures of its own messages.
  if (context == nullptr) return;
  auto* operation = static_cast<Operation*>(context);
  ActiveJob* work = std::exchange(operation->work, nullptr);
  if (work == nullptr) return;
  unused_.push_back(operation);
  --work->outstanding;
  if (work->is_probe) {
    // A late answer counts.
    work->stopped.reset();
    work->cancel_at = Clock::time_point::max();
    const auto late =
        std::ranges::find_if(unanswered_, [&](const ActiveJob& probe) { return &probe == work; });
    if (late != unanswered_.end()) jobs_.splice(jobs_.end(), unanswered_, late);
  }
  if (!failure.empty()) fail_job(*work, failure);
}

void ReadQueue::stop(ActiveJob& work, transport::Outcome outcome) {
  if (work.stopped) return;
  work.stopped = std::move(outcome);
  work.drain_by = Clock::now() + kDrainLimit;
}

void ReadQueue::fail_job(ActiveJob& work, const std::string& reason) {
  if (!work.is_probe) work.channel->fail(reason, false);
  stop(work, work.is_probe ? transport::Outcome{Error(ErrorCode::Unsupported, reason)}
                           : work.channel->outcome());
}

void ReadQueue::close() {
  endpoint_.reset();
  jobs_.splice(jobs_.end(), unanswered_);
  for (const auto& channel : std::exchange(channels_, {})) {
    channel->fail("the endpoint was closed to stop another transfer", true);
  }
  for (const ActiveJob& work : std::exchange(jobs_, {})) {
    work.job.done(work.stopped.value_or(work.channel->outcome()));
  }
}

}  // namespace shardwire::libfabric
