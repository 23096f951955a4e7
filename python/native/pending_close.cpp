#include "python/native/pending_close.hpp"

#include <cstdlib>
#include <memory>
#include <thread>
#include <tuple>
#include <utility>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/process_bound.hpp"
#include "core/fail.hpp"
#include "net/auth/authenticator.hpp"

namespace shardwire::python {
namespace {

struct PendingClose {
  Registry registry;
  Seconds limit;
  HomeProcess home;
};

/// Runs after the interpreter has ended, which the registry's thread does not need.
void close_when_unused(int status, void* argument) {
  const std::unique_ptr<PendingClose> pending(static_cast<PendingClose*>(argument));
  if (!pending->home.is_current()) return;
  const auto end = Clock::now() + pending->limit;
  while (status == 0 && Clock::now() < end && pending->registry.counters().at("sessions") > 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  pending->registry.close();
}

}  // namespace

void close_at_process_exit(Registry registry, Seconds limit) {
  // OpenSSL adds its clean-up on first use, and exit handlers that were added later run earlier.
  net::sign("any token", {});
  auto pending = std::make_unique<PendingClose>(PendingClose{std::move(registry), limit});
  if (::on_exit(close_when_unused, pending.get()) != 0) fail_system("add an exit handler", ENOMEM);
  std::ignore = pending.release();
}

}  // namespace shardwire::python
