#include "ucx/worker.hpp"

#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <optional>
#include <utility>

#include "core/fail.hpp"
#include "core/mailbox.hpp"
#include "core/thread.hpp"

namespace shardwire::ucx {
namespace {

/// Longer than the gaps within a stream of fragments, and about the cost of a sleep.
constexpr std::chrono::microseconds kSpin{50};
/// A worker whose shared-memory peer has a full queue cannot be armed. After this long the peer is
/// taken to be stalled, and the worker naps between tries.
constexpr std::chrono::milliseconds kStalledAfter{20};
constexpr int kNapMilliseconds = 2;

}  // namespace

Bell::Bell() : event_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!event_) fail_system("create an event");
}

void Bell::ring() const {
  ::eventfd_write(event_.get(), 1);
}

void Bell::wait(int fd, int milliseconds) const {
  std::array<pollfd, 2> watched{{{event_.get(), POLLIN}, {fd, POLLIN}}};
  ::poll(watched.data(), watched.size(), milliseconds);
  eventfd_t rings = 0;
  if (watched[0].revents != 0) ::eventfd_read(event_.get(), &rings);
}

Worker::Worker(std::shared_ptr<Context> context)
    : context_(std::move(context)), handle_(nullptr, ucp().worker_destroy) {
  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SINGLE;
  ucp_worker_h made = nullptr;
  check(ucp().worker_create(context_->get(), &parameters, &made), "create a worker");
  handle_.reset(made);
  check(ucp().worker_get_efd(made, &events_), "wait for events");
}

Bytes Worker::address() const {
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  check(ucp().worker_query(get(), &attributes), "pack an address");
  const auto* first = reinterpret_cast<const std::uint8_t*>(attributes.address);
  Bytes packed(first, first + attributes.address_length);
  ucp().worker_release_address(get(), attributes.address);
  return packed;
}

void Worker::turn(const Bell& bell, int milliseconds) {
  if (ucp().worker_progress(get()) != 0) {
    stay_awake();
    return;
  }
  const Clock::duration idle = Clock::now() - last_active_;
  if (idle < kSpin) return;
  if (ucp().worker_arm(get()) == UCS_OK) {
    bell.wait(events_, milliseconds);
    stay_awake();
  } else if (idle < kStalledAfter) {
    std::this_thread::yield();
  } else {
    bell.wait(-1, kNapMilliseconds);
  }
}

Server::Server(const std::shared_ptr<Context>& context) {
  const auto started = std::make_shared<Mailbox<std::optional<Error>>>();
  thread_ = start_thread("shardwire-ucx", [this, context, started] {
    std::optional<Worker> worker;
    try {
      address_ = worker.emplace(context).address();
    } catch (...) {
      started->push(current_error());
      return;
    }
    started->push({});
    while (!stopping_) worker->turn(bell_, -1);
  });
  if (const std::optional<Error> failure = started->pop_uninterruptibly()) {
    thread_.join();
    throw Error(*failure);
  }
}

Server::~Server() {
  stopping_ = true;
  bell_.ring();
  thread_.join();
}

}  // namespace shardwire::ucx
