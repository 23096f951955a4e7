#include "verbs/queues/poller.hpp"

#include <poll.h>

#include <cerrno>
#include <chrono>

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

Poller::Poller(const Hardware& hardware)
    : hardware_(&hardware), thread_(start_thread("shardwire-verbs", [this] { run(); })) {}

Poller::~Poller() {
  stopping_ = true;
  wakeup_.set();
  thread_.join();
}

void Poller::watch(const std::shared_ptr<Watcher>& watcher) {
  const std::lock_guard lock(mutex_);
  watchers_[watcher.get()] = watcher;
}

void Poller::forget(const Watcher* watcher) {
  const std::lock_guard lock(mutex_);
  watchers_.erase(watcher);
  std::erase_if(alarms_, [&](const auto& alarm) { return alarm.second == watcher; });
}

void Poller::set_alarm(const Watcher* watcher, Clock::time_point time) {
  const std::lock_guard lock(mutex_);
  const auto alarm = alarms_.emplace(time, watcher);
  if (alarm == alarms_.begin()) wakeup_.set();
}

void Poller::run() {
  const auto& devices = hardware_->devices;
  std::vector<pollfd> sources;
  for (const auto& device : devices) {
    sources.push_back({.fd = device->completion_events()->fd, .events = POLLIN});
    sources.push_back({.fd = device->context()->async_fd, .events = POLLIN});
  }
  sources.push_back({.fd = wakeup_.fd(), .events = POLLIN});

  while (!stopping_) {
    if (::poll(sources.data(), sources.size(), fire_due_alarms()) <= 0) continue;
    for (std::size_t i = 0; i < devices.size(); ++i) {
      pollfd& completions = sources[2 * i];
      pollfd& events = sources[(2 * i) + 1];
      if (completions.revents != 0 && !take_completion_event(*devices[i])) completions.fd = -1;
      if (events.revents != 0 && !take_async_event(*devices[i])) events.fd = -1;
    }
    if (sources.back().revents != 0) wakeup_.clear();
  }
}

int Poller::fire_due_alarms() {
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
bool Poller::take_completion_event(const Device& device) {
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

std::shared_ptr<Poller::Watcher> Poller::find(const void* context) {
  const std::lock_guard lock(mutex_);
  const auto found = watchers_.find(context);
  return found != watchers_.end() ? found->second.lock() : nullptr;
}

std::vector<std::shared_ptr<Poller::Watcher>> Poller::affected_watchers(
    const Device& device, const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR:
      return {find(event.element.cq->cq_context)};
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return {find(event.element.qp->qp_context)};
    case IBV_EVENT_DEVICE_FATAL:
      return watchers_of(device);
    default:
      return {};
  }
}

std::vector<std::shared_ptr<Poller::Watcher>> Poller::watchers_of(const Device& device) {
  std::vector<std::shared_ptr<Watcher>> found;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [context, watcher] : watchers_) found.push_back(watcher.lock());
  }
  // Dropping a watcher may destroy it, which takes the lock.
  std::erase_if(found,
                [&](const auto& watcher) { return !watcher || &watcher->device() != &device; });
  return found;
}

}  // namespace shardwire::verbs
