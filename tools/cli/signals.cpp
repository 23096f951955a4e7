#include "tools/cli/signals.hpp"

#include <atomic>
#include <csignal>

#include "core/fail.hpp"

namespace shardwire::tools {
namespace {

std::atomic<bool> stop_flag = false;

}  // namespace

void catch_stop_signals() {
  // Without SA_RESTART, so that a write to a pipe which nobody reads can be stopped too.
  struct sigaction action{};
  action.sa_handler = [](int) { stop_flag = true; };
  ::sigaction(SIGINT, &action, nullptr);
  ::sigaction(SIGTERM, &action, nullptr);
  // A file that outgrows `ulimit -f` then fails its write, and is cleaned up.
  action.sa_handler = SIG_IGN;
  ::sigaction(SIGXFSZ, &action, nullptr);
}

bool stop_requested() {
  return stop_flag;
}

void throw_if_stop_requested() {
  if (stop_flag) fail(ErrorCode::Cancelled, "interrupted");
}

void wait_for_stop() {
  // Blocked between the check and the sleep, so that none is missed.
  sigset_t stops;
  sigset_t previous;
  sigemptyset(&stops);
  sigaddset(&stops, SIGINT);
  sigaddset(&stops, SIGTERM);
  ::pthread_sigmask(SIG_BLOCK, &stops, &previous);
  while (!stop_flag.exchange(false)) ::sigsuspend(&previous);
  ::pthread_sigmask(SIG_SETMASK, &previous, nullptr);
}

}  // namespace shardwire::tools
