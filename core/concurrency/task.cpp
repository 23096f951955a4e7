#include "core/concurrency/task.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "shardwire/handle.hpp"

namespace shardwire {

void Task::run() {
  std::unique_lock lock(mutex_);
  auto body = std::exchange(body_, nullptr);
  lock.unlock();
  if (!body) return;
  const Activity with_callbacks;
  const Inside throughout(with_callbacks);
  std::optional<Inside> until_done(std::in_place, *this);
  std::exception_ptr failure = attempt(body);
  // What the body holds is let go before anyone learns that it is done.
  body = nullptr;

  lock.lock();
  failure_ = std::move(failure);
  done_ = true;
  if (done_flag_) done_flag_->set();
  ended_.notify_all();
  const auto callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  until_done.reset();
  for (const auto& callback : callbacks) {
    try {
      callback();
    } catch (...) {
      log(LogLevel::Warning, fmt::format("an on_done callback threw: {}", current_error().what()));
    }
  }
}

void Task::cancel(const std::shared_ptr<Task>& task) {
  if (!task->home_.is_current()) return;
  task->stop_.request_stop();
  wait_or_defer(*task, [task] { task->cancel_and_wait(); });
}

void Task::cancel_and_wait() {
  if (!home_.is_current()) return;
  stop_.request_stop();
  run();
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return done_; });
}

bool Task::wait(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  // A wait that is already over would still cost a poller the timer's slack.
  if (deadline.expired()) return done_;
  return deadline.try_wait(ended_, lock, [this] { return done_; });
}

void Task::on_done(std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!done_) {
    callbacks_.push_back(std::move(callback));
    return;
  }
  lock.unlock();
  callback();
}

int Task::fd() {
  const std::lock_guard lock(mutex_);
  if (!done_flag_) done_flag_.emplace();
  if (done_) done_flag_->set();
  return done_flag_->fd();
}

void Task::rethrow() const {
  if (failure_) std::rethrow_exception(failure_);
}

void close_task_pool(ThreadPool& pool) {
  if (Inside::any()) {
    pool.release();
  } else {
    pool.close();
  }
}

namespace {

Task& require(const std::shared_ptr<Task>& task) {
  if (!task) invalid("the handle was moved from");
  return *task;
}

}  // namespace

HandleBase& HandleBase::operator=(HandleBase&& other) noexcept {
  if (this == &other) return *this;
  cancel();
  task_ = std::move(other.task_);
  owner_ = std::move(other.owner_);
  return *this;
}

HandleBase::~HandleBase() {
  cancel();
}

bool HandleBase::done(Seconds timeout) const {
  return require(task_).wait(Deadline(timeout));
}

void HandleBase::cancel() {
  if (task_) Task::cancel(task_);
}

void HandleBase::on_done(std::function<void()> callback) {
  require(task_).on_done(std::move(callback));
}

int HandleBase::fd() const {
  return require(task_).fd();
}

void HandleBase::finish(std::optional<Seconds> timeout) {
  // The call has a deadline of its own.
  const Deadline deadline(timeout.value_or(Seconds::max()));
  const auto kept = task_;  // An `on_done` that runs here may destroy the handle.
  Task& task = require(kept);
  bool in_time = false;
  try {
    in_time = task.wait(deadline);
  } catch (const Error&) {
    task.cancel_and_wait();
    throw;
  }
  if (!in_time) task.cancel_and_wait();
  try {
    task.rethrow();
  } catch (const Error& error) {
    if (in_time || error.code() != ErrorCode::Cancelled) {
      // A copy, since the task's thread may be the one that frees the original.
      throw Error(error);
    }
    throw Error(ErrorCode::Timeout,
                fmt::format("timed out after {:g} s waiting for a call, which is now cancelled",
                            timeout.value_or(Seconds{}).count()),
                error.partial());
  }
}

}  // namespace shardwire
