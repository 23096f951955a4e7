#include "verbs/queues/poller.hpp"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <functional>
#include <list>
#include <span>
#include <thread>
#include <unordered_map>
#include <utility>

#include "core/concurrency/readable_flag.hpp"
#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire::verbs {
namespace {

bool may_retry(int number) {
  return number == EAGAIN || number == EINTR;
}

LogLevel severity(ibv_event_type event) {
  const bool serious = event == IBV_EVENT_DEVICE_FATAL || event == IBV_EVENT_CQ_ERR ||
                       event == IBV_EVENT_QP_FATAL || event == IBV_EVENT_PORT_ERR;
  return serious ? LogLevel::Warning : LogLevel::Debug;
}

}  // namespace

/// One thread, and the watchers of one device.
class Poller::Loop : Immovable {
 public:
  Loop() : epoll_(::epoll_create1(EPOLL_CLOEXEC)) {
    if (!epoll_) fail_system("set up an RDMA poller");
    listen(wakeup_.fd(), [this] {
      wakeup_.clear();
      return true;
    });
    thread_ = start_thread("shardwire-verbs", [this] { run(); });
  }
  ~Loop() { stop(); }

  void stop() {
    stopping_ = true;
    wakeup_.set();
    if (thread_.joinable()) thread_.join();
  }

  /// Calls `take` whenever `fd` is readable, until it returns false.
  void listen(int fd, std::function<bool()> take) {
    const std::lock_guard lock(mutex_);
    epoll_event event{.events = EPOLLIN,
                      .data = {.ptr = &sources_.emplace_back(Source{fd, std::move(take)})}};
    if (::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd, &event) != 0) {
      fail_system("wait for an RDMA device's events");
    }
  }

  void serve(const Device& device) {
    listen(device.completion_events()->fd, [this, &device] { return take_completion(device); });
  }

  void watch(const std::shared_ptr<Watcher>& watcher) {
    const std::lock_guard lock(mutex_);
    watchers_[watcher.get()] = watcher;
  }

  void forget(const Watcher* watcher) {
    const std::lock_guard lock(mutex_);
    watchers_.erase(watcher);
    std::erase_if(alarms_, [&](const auto& alarm) { return alarm.second == watcher; });
  }

  void set_alarm(const Watcher* watcher, Clock::time_point time) {
    const std::lock_guard lock(mutex_);
    const auto alarm = alarms_.emplace(time, watcher);
    if (alarm == alarms_.begin()) wakeup_.set();
  }

  std::shared_ptr<Watcher> find(const void* context) {
    const std::lock_guard lock(mutex_);
    const auto found = watchers_.find(context);
    return found != watchers_.end() ? found->second.lock() : nullptr;
  }

  /// Null for those that are being destroyed.
  std::vector<std::shared_ptr<Watcher>> watchers() {
    std::vector<std::shared_ptr<Watcher>> found;
    const std::lock_guard lock(mutex_);
    found.reserve(watchers_.size());
    for (const auto& [context, watcher] : watchers_) found.push_back(watcher.lock());
    return found;
  }

 private:
  struct Source {
    int fd = -1;
    std::function<bool()> take;
  };

  void run() {
    std::array<epoll_event, 4> ready{};
    while (!stopping_) {
      const int count = ::epoll_wait(epoll_.get(), ready.data(), ready.size(), fire_due_alarms());
      for (const epoll_event& event : std::span(ready).first(std::max(count, 0))) {
        const Source& source = *static_cast<const Source*>(event.data.ptr);
        if (!source.take()) ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, source.fd, nullptr);
      }
    }
  }

  /// Returns the milliseconds until the next alarm, or -1.
  int fire_due_alarms() {
    while (true) {
      std::unique_lock lock(mutex_);
      if (alarms_.empty()) return -1;
      const auto [time, context] = *alarms_.begin();
      const auto wait = std::chrono::ceil<std::chrono::milliseconds>(time - Clock::now());
      if (wait.count() > 0) return static_cast<int>(wait.count());
      alarms_.erase(alarms_.begin());
      lock.unlock();
      if (const auto watcher = find(context)) watcher->on_alarm();
    }
  }

  // Destroying a verbs object waits until its events are acknowledged. So a context is looked up
  // before that, while its address cannot have been reused, and its watcher is called after.
  bool take_completion(const Device& device) {
    ibv_cq* queue = nullptr;
    void* context = nullptr;
    if (driver().get_cq_event(device.completion_events(), &queue, &context) != 0) {
      return may_retry(errno);
    }
    const auto watcher = find(context);
    driver().ack_cq_events(queue, 1);
    if (watcher) watcher->on_completions();
    return true;
  }

  FileDescriptor epoll_;
  ReadableFlag wakeup_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::list<Source> sources_;
  std::unordered_map<const void*, std::weak_ptr<Watcher>> watchers_;
  std::multimap<Clock::time_point, const Watcher*> alarms_;
  std::thread thread_;
};

void Poller::Watcher::set_alarm(Clock::time_point time) const {
  loop_->set_alarm(this, time);
}

void Poller::Watcher::stop_watching() const {
  if (loop_ != nullptr) loop_->forget(this);
}

Poller::Poller(const Hardware& hardware) {
  Loop& first = *loops_.emplace_back(std::make_unique<Loop>());
  for (const auto& device : hardware.devices) {
    first.listen(device->context()->async_fd,
                 [this, &device = *device] { return take_async_event(device); });
  }
}

// A thread may touch the watchers of another, so all stop before any is destroyed.
Poller::~Poller() {
  for (const auto& loop : loops_) loop->stop();
}

void Poller::watch(const std::shared_ptr<Watcher>& watcher) {
  const Device& device = watcher->device();
  const std::lock_guard lock(mutex_);
  if (!serving_.contains(&device)) {
    if (loops_.size() == serving_.size()) loops_.push_back(std::make_unique<Loop>());
    loops_.back()->serve(device);
    serving_[&device] = loops_.back().get();
  }
  watcher->loop_ = serving_.at(&device);
  watcher->loop_->watch(watcher);
}

bool Poller::take_async_event(const Device& device) {
  ibv_async_event event{};
  if (driver().get_async_event(device.context(), &event) != 0) return may_retry(errno);
  const auto watchers = affected_watchers(device, event);
  driver().ack_async_event(&event);
  log(severity(event.event_type),
      fmt::format("{} reports: {}", device.name(), driver().event_type_str(event.event_type)));
  for (const auto& watcher : watchers) {
    if (watcher) watcher->on_fatal_event(event.event_type);
  }
  return true;
}

std::vector<std::shared_ptr<Poller::Watcher>> Poller::affected_watchers(
    const Device& device, const ibv_async_event& event) {
  const std::lock_guard lock(mutex_);
  if (!serving_.contains(&device)) return {};
  Loop& loop = *serving_.at(&device);
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR:
      return {loop.find(event.element.cq->cq_context)};
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return {loop.find(event.element.qp->qp_context)};
    case IBV_EVENT_DEVICE_FATAL:
      return loop.watchers();
    default:
      return {};
  }
}

}  // namespace shardwire::verbs
