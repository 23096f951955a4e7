#pragma once

#include <functional>
#include <memory>

#include "core/concurrency/readable_flag.hpp"
#include "ucx/context.hpp"

namespace shardwire::ucx {

/// Sleeps until `wakeup` is set, which it clears, or `fd` is readable. A negative time has no end.
void await_wakeup(const ReadableFlag& wakeup, int fd, int milliseconds);

/// One end of one channel, used by one thread. UCX has no other way to shut a peer out than to
/// destroy the worker, with its sockets, queue pairs and queued requests.
class Worker : Immovable {
 public:
  explicit Worker(std::shared_ptr<Context> context);

  [[nodiscard]] ucp_worker_h get() const { return handle_.get(); }
  [[nodiscard]] Bytes address() const;

  /// Makes its one endpoint. The peer's worker does the same, and UCX pairs the two.
  void connect(const Bytes& peer_address);
  /// Closes the endpoint by force, and gives UCX a moment to end the requests that keep it `busy`.
  void disconnect(const std::function<bool()>& busy);
  [[nodiscard]] ucp_ep_h endpoint() const { return endpoint_; }
  /// Whether UCX has chosen TCP for the endpoint's messages, or does not say.
  [[nodiscard]] bool talks_over_tcp() const;

  /// UCS_OK until the endpoint or an operation has failed.
  [[nodiscard]] ucs_status_t status() const { return status_; }
  void note(ucs_status_t status) { status_ = status_ == UCS_OK ? status : status_; }
  /// Whether an operation that has just been started is still in progress. Notes a failure.
  bool is_pending(ucs_status_ptr_t request);
  /// Starts to receive exactly `length` bytes of the endpoint's stream.
  ucs_status_ptr_t receive(void* data, std::size_t length, ucp_request_param_t parameters) const;

  /// Lets UCX make progress. After it has been idle for a while, sleeps as `await_wakeup` does.
  void progress(const ReadableFlag& wakeup, int milliseconds);

 private:
  std::shared_ptr<Context> context_;
  ucs_status_t status_ = UCS_OK;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> handle_;
  ucp_ep_h endpoint_ = nullptr;
  int events_ = -1;
  Clock::time_point last_active_ = Clock::now();
  Clock::time_point busy_since_ = last_active_;  ///< The end of its last long sleep.
};

/// For an operation on memory of that device.
ucp_request_param_t parameters_for(Device device);

}  // namespace shardwire::ucx
