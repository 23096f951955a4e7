#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>

namespace shardwire {

/// `getpid` for hot paths, where its system call would cost as much as a small transfer.
inline pid_t this_process() {
  static constinit std::atomic<pid_t> cached = 0;
  if (const pid_t known = cached.load(std::memory_order_relaxed); known != 0) return known;
  // Threads that race here add the handler twice, which is harmless. A forked child has it already.
  static constinit std::atomic<bool> forks_forget = false;
  if (!forks_forget && ::pthread_atfork(nullptr, nullptr, [] { cached = 0; }) != 0)
    return ::getpid();
  forks_forget = true;
  return cached = ::getpid();
}

}  // namespace shardwire
