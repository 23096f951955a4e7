#include "ucx/worker.hpp"

#include <poll.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <thread>
#include <utility>

#include "core/fail.hpp"

namespace shardwire::ucx {
namespace {

/// How long an idle worker polls before it sleeps: about the cost of a sleep.
constexpr std::chrono::microseconds kSpin{50};
/// In a long transfer a worker polls across longer gaps, since two ends that wake each other tend
/// to be put on one processor.
constexpr std::chrono::milliseconds kLongestSpin{2};
/// A worker whose shared-memory peer has a full queue cannot be armed. After this long the peer is
/// taken to be stalled, and the worker sleeps between tries.
constexpr std::chrono::milliseconds kStalledAfter{20};
constexpr int kStalledSleepMilliseconds = 2;
constexpr std::chrono::seconds kCloseLimit{1};

}  // namespace

void await_wakeup(const ReadableFlag& wakeup, int fd, int milliseconds) {
  std::array<pollfd, 2> watched{{{wakeup.fd(), POLLIN}, {fd, POLLIN}}};
  ::poll(watched.data(), watched.size(), milliseconds);
  if (watched[0].revents != 0) wakeup.clear();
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

void Worker::connect(const Bytes& peer_address) {
  ucp_ep_params_t parameters{};
  parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER;
  parameters.address = reinterpret_cast<const ucp_address_t*>(peer_address.data());
  parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  parameters.err_handler.arg = this;
  parameters.err_handler.cb = [](void* worker, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Worker*>(worker)->note(status);
  };
  check(ucp().ep_create(get(), &parameters, &endpoint_), "create an endpoint");
}

void Worker::disconnect(const std::function<bool()>& busy) {
  if (endpoint_ == nullptr) return;
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
  ucs_status_ptr_t closing = ucp().ep_close_nbx(std::exchange(endpoint_, nullptr), &parameters);
  const bool pending = is_pending(closing);
  const auto closed = [&] {
    return !pending || ucp().request_check_status(closing) != UCS_INPROGRESS;
  };
  // This lets UCX free its requests. What stops their writes for certain is the worker's end.
  const auto limit = Clock::now() + kCloseLimit;
  while ((busy() || !closed()) && Clock::now() < limit) {
    if (ucp().worker_progress(get()) == 0) std::this_thread::yield();
  }
  if (pending) ucp().request_free(closing);
}

bool Worker::talks_over_tcp() const {
  char* text = nullptr;
  std::size_t size = 0;
  FILE* stream = ::open_memstream(&text, &size);
  if (stream == nullptr) fail_system("ask UCX for its choice of transports");
  // UCX 1.13 tells in no other way. A line reads "lane[0]: 2:tcp/lo.0 md[1] -> ... am am_bw#0".
  ucp().ep_print_info(endpoint_, stream);
  static_cast<void>(std::fclose(stream));
  const std::unique_ptr<char, void (*)(void*)> owned(text, std::free);
  std::istringstream lines(std::string(text, size));
  for (std::string line; std::getline(lines, line);) {
    const auto has = [padded = line + ' '](const char* word) {
      return padded.find(word) != std::string::npos;
    };
    if (has("lane[") && has(" am ")) return has(":tcp/");
  }
  return true;
}

bool Worker::is_pending(ucs_status_ptr_t request) {
  last_active_ = Clock::now();
  if (UCS_PTR_IS_ERR(request)) note(UCS_PTR_STATUS(request));
  return UCS_PTR_IS_PTR(request);
}

ucs_status_ptr_t Worker::receive(void* data, std::size_t length,
                                 ucp_request_param_t parameters) const {
  parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  parameters.flags = UCP_STREAM_RECV_FLAG_WAITALL;
  std::size_t received = 0;
  return ucp().stream_recv_nbx(endpoint_, data, length, &received, &parameters);
}

void Worker::progress(const ReadableFlag& wakeup, int milliseconds) {
  if (ucp().worker_progress(get()) != 0) {
    last_active_ = Clock::now();
    return;
  }
  const Clock::time_point now = Clock::now();
  const Clock::duration idle = now - last_active_;
  if (idle < kSpin) return;
  const auto spin = std::min<Clock::duration>((last_active_ - busy_since_) / 2, kLongestSpin);
  if (idle >= spin && ucp().worker_arm(get()) == UCS_OK) {
    await_wakeup(wakeup, events_, milliseconds);
    last_active_ = Clock::now();
    if (last_active_ - now > kLongestSpin) busy_since_ = last_active_;
  } else if (idle < kStalledAfter) {
    std::this_thread::yield();
  } else {
    await_wakeup(wakeup, -1, kStalledSleepMilliseconds);
  }
}

ucp_request_param_t parameters_for(Device device) {
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memory_type = memory_type(device);
  return parameters;
}

}  // namespace shardwire::ucx
