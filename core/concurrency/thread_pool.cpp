#include "core/concurrency/thread_pool.hpp"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "core/concurrency/thread.hpp"

namespace shardwire {

struct ThreadPool::Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> waiting;
  std::vector<std::thread> threads;
  std::set<std::thread::id> serving;  ///< Also those that a close has taken from `threads`.
  std::size_t idle = 0;
  bool closed = false;

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      ++idle;
      changed.wait(lock, [this] { return closed || !waiting.empty(); });
      --idle;
      if (waiting.empty()) break;
      auto work = std::move(waiting.front());
      waiting.pop_front();
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
    }
    serving.erase(std::this_thread::get_id());
    changed.notify_all();
  }
};

ThreadPool::ThreadPool(const char* name, std::size_t max_threads)
    : name_(name), max_threads_(max_threads), queue_(std::make_shared<Queue>()) {}

ThreadPool::~ThreadPool() {
  for (std::thread& thread : take_threads()) join_or_detach(thread);
}

bool ThreadPool::submit(std::function<void()>&& work) {
  const std::lock_guard lock(queue_->mutex);
  if (queue_->closed) return false;
  if (queue_->waiting.size() >= queue_->idle && queue_->threads.size() < max_threads_) {
    queue_->threads.push_back(start_thread(name_, [queue = queue_] { queue->serve(); }));
    queue_->serving.insert(queue_->threads.back().get_id());
  }
  queue_->waiting.push_back(std::move(work));
  queue_->changed.notify_one();
  return true;
}

bool ThreadPool::is_backed_up() const {
  const std::lock_guard lock(queue_->mutex);
  return queue_->threads.size() == max_threads_ && queue_->waiting.size() > queue_->idle;
}

std::vector<std::thread> ThreadPool::take_threads() {
  const std::lock_guard lock(queue_->mutex);
  queue_->closed = true;
  queue_->changed.notify_all();
  return std::exchange(queue_->threads, {});
}

void ThreadPool::close() {
  for (std::thread& thread : take_threads()) join_or_detach(thread);
  std::unique_lock lock(queue_->mutex);
  if (queue_->serving.contains(std::this_thread::get_id())) return;
  queue_->changed.wait(lock, [this] { return queue_->serving.empty(); });
}

void ThreadPool::release() {
  for (std::thread& thread : take_threads()) thread.detach();
}

}  // namespace shardwire
