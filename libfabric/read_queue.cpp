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
          std::min<std::size_t>(domain.info().ep_attr->max_msg_size, kGiB))),
      endpoint_(std::make_unique<Endpoint>(domain)) {}

void ReadQueue::leave(const std::shared_ptr<ChannelHealth>& channel) {
  channels_.erase(channel);
  if (channels_.empty()) close();
  if (endpoint_) endpoint_->remove_unused();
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
    stop(work, {Error(ErrorCode::Cancelled, "the transfer was cancelled")});
  }
}

bool ReadQueue::advance() {
  bool active = endpoint_->poll(
      [this](void* context, const std::string& failure) { complete(context, failure); });
  must_retry_ = false;
  bool overdue = false;
  for (auto work = jobs_.begin(); work != jobs_.end();) {
    if (!work->stopped && !work->channel->healthy()) stop(*work, work->channel->outcome());
    active = post(*work) || active;
    if (work->outstanding > 0 || (!work->stopped && work->segment < work->targets.size())) {
      overdue = overdue || (work->stopped && Clock::now() >= work->drain_by);
      ++work;
      continue;
    }
    transport::Outcome outcome = work->stopped.value_or(transport::Outcome{});
    outcome.operations = work->operations;
    work->job.done(std::move(outcome));
    work = jobs_.erase(work);
  }
  if (overdue) close();
  return active || overdue;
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
  if (!failure.empty()) fail_job(*work, failure);
}

void ReadQueue::stop(ActiveJob& work, transport::Outcome outcome) {
  if (work.stopped) return;
  work.stopped = std::move(outcome);
  // An owner that never answers its probe must not cost the others their channels.
  if (!work.is_probe) work.drain_by = Clock::now() + kDrainLimit;
}

void ReadQueue::fail_job(ActiveJob& work, const std::string& reason) {
  if (!work.is_probe) work.channel->fail(reason, false);
  stop(work, work.is_probe ? transport::Outcome{Error(ErrorCode::Unsupported, reason)}
                           : work.channel->outcome());
}

void ReadQueue::close() {
  endpoint_.reset();
  for (const auto& channel : std::exchange(channels_, {})) {
    channel->fail("the endpoint was closed to stop another transfer", true);
  }
  for (const ActiveJob& work : std::exchange(jobs_, {})) {
    work.job.done(work.stopped.value_or(work.channel->outcome()));
  }
}

}  // namespace shardwire::libfabric
