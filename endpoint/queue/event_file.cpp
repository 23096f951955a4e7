#include "endpoint/queue/event_file.hpp"

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <chrono>
#include <cstdint>

#include "core/fail.hpp"

namespace shardwire::endpoint {

EventFile::EventFile(int wake_up)
    : epoll_(::epoll_create1(EPOLL_CLOEXEC)),
      timer_(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK)) {
  if (!epoll_ || !timer_ || !add({.fd = wake_up, .events = POLLIN}) ||
      !add({.fd = timer_.get(), .events = POLLIN})) {
    fail_system("make a file descriptor to wait on");
  }
}

bool EventFile::add(pollfd file) const {
  epoll_event event{.events = static_cast<std::uint16_t>(file.events)};
  return ::epoll_ctl(fd(), EPOLL_CTL_ADD, file.fd, &event) == 0;
}

void EventFile::watch(pollfd file, std::optional<Clock::time_point> alarm) {
  // A new socket may have the number of the old one, so none is taken to be the same.
  if (watched_ >= 0) ::epoll_ctl(fd(), EPOLL_CTL_DEL, watched_, nullptr);
  watched_ = file.fd;
  // If the kernel has no room to watch it, the loop must poll.
  if (file.fd >= 0 && !add(file)) alarm = Clock::now();
  const auto time = alarm.value_or(Clock::time_point()).time_since_epoch();
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  const itimerspec setting{
      .it_value = {seconds.count(), std::chrono::nanoseconds(time - seconds).count()}};
  ::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

}  // namespace shardwire::endpoint
