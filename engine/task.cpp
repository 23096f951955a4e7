#include "engine/task.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/thread.hpp"
#include "shardwire/handle.hpp"

namespace shardwire {
namespace engine {

void Task::run() {
  std::unique_lock lock(mutex_);
  auto body = std::exchange(body_, nullptr);
  lock.unlock();
  if (!body) return;
  std::exception_ptr failure;
  try {
    body();
  } catch (...) {
    failure = std::current_exception();
  }
  // What the body holds is let go before anyone learns that it is done.
  body = nullptr;

  lock.lock();
  failure_ = std::move(failure);
  done_ = true;
  ended_.notify_all();
  const auto callbacks = std::exchange(callbacks_, {});
  lock.unlock();
  for (const auto& callback : callbacks) {
    try {
      callback();
    } catch (...) {
      log(LogLevel::Warning, fmt::format("an on_done callback threw: {}", current_error().what()));
    }
  }
}

void Task::cancel() {
  if (!home_.is_current()) return;
  stop_.request_stop();
  run();
  std::unique_lock lock(mutex_);
  ended_.wait(lock, [this] { return done_; });
}

bool Task::wait(const Deadline& deadline) {
  std::unique_lock lock(mutex_);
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

void Task::rethrow() const {
  if (failure_) std::rethrow_exception(failure_);
}

struct TaskPool::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::shared_ptr<Task>> tasks;
  std::vector<std::thread> threads;
  std::size_t idle = 0;
  bool closed = false;

  void work() {
    std::unique_lock lock(mutex);
    while (true) {
      ++idle;
      changed.wait(lock, [this] { return closed || !tasks.empty(); });
      --idle;
      if (tasks.empty()) return;
      auto task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      std::exchange(task, nullptr)->run();
      lock.lock();
    }
  }
};

TaskPool::TaskPool(std::size_t max_threads)
    : max_threads_(max_threads), queue_(std::make_shared<Queue>()) {}

TaskPool::~TaskPool() {
  close();
}

void TaskPool::submit(std::shared_ptr<Task> task) {
  const std::lock_guard lock(queue_->mutex);
  if (queue_->tasks.size() >= queue_->idle && queue_->threads.size() < max_threads_) {
    queue_->threads.push_back(start_thread("shardwire-call", [queue = queue_] { queue->work(); }));
  }
  queue_->tasks.push_back(std::move(task));
  queue_->changed.notify_one();
}

void TaskPool::close() {
  std::unique_lock lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_all();
  auto threads = std::exchange(queue_->threads, {});
  lock.unlock();
  for (std::thread& thread : threads) join_or_detach(thread);
}

}  // namespace engine

namespace {

engine::Task& require(const std::shared_ptr<engine::Task>& task) {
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
  if (task_) task_->cancel();
}

void HandleBase::on_done(std::function<void()> callback) {
  require(task_).on_done(std::move(callback));
}

void HandleBase::finish(std::optional<Seconds> timeout) {
  // The call has a deadline of its own.
  const Deadline deadline(timeout.value_or(Seconds::max()));
  engine::Task& task = require(task_);
  bool in_time = false;
  try {
    in_time = task.wait(deadline);
  } catch (const Error&) {
    task.cancel();
    throw;
  }
  if (!in_time) task.cancel();
  try {
    task.rethrow();
  } catch (const Error& error) {
    if (in_time || error.code() != ErrorCode::Cancelled) throw;
    throw Error(ErrorCode::Timeout,
                fmt::format("timed out after {:g} s waiting for a call, which is now cancelled",
                            timeout.value_or(Seconds{}).count()),
                error.partial());
  }
}

}  // namespace shardwire
