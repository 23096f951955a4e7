#include "ucx/stream_server.hpp"

#include <bit>
#include <optional>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"

namespace shardwire::ucx {
namespace {

/// Carries out one reader's StreamRequests, in order.
class RequestLoop : Immovable {
 public:
  RequestLoop(const std::shared_ptr<Context>& context, const Bytes& reader_address)
      : worker_(context) {
    worker_.connect(reader_address);
  }
  ~RequestLoop() {
    worker_.disconnect([this] { return receiving(); });
  }

  Worker& worker() { return worker_; }

  void serve() {
    while (!receiving() && worker_.status() == UCS_OK) {
      if (std::exchange(has_request_, false)) {
        carry_out(request_);
      } else {
        receive(&request_, sizeof request_, {});
        has_request_ = true;
      }
    }
  }

 private:
  void carry_out(const StreamRequest& request) {
    static constexpr std::byte kFlushed{};
    void* data = std::bit_cast<void*>(request.address);
    const Device device = request.on_gpu != 0 ? Device::cuda() : Device{};
    if (request.kind == StreamRequest::Kind::Get) {
      send(data, request.length, device);
    } else if (request.kind == StreamRequest::Kind::Put) {
      receive(data, request.length, device);
    } else {
      send(&kFlushed, 1, {});
    }
  }

  void send(const void* data, std::size_t length, Device device) {
    const ucp_request_param_t parameters = parameters_for(device);
    ucs_status_ptr_t request = ucp().stream_send_nbx(worker_.endpoint(), data, length, &parameters);
    if (worker_.is_pending(request)) ucp().request_free(request);
  }

  void receive(void* data, std::size_t length, Device device) {
    ucs_status_ptr_t request = worker_.receive(data, length, parameters_for(device));
    if (worker_.is_pending(request)) pending_receive_ = request;
  }

  bool receiving() {
    if (pending_receive_ == nullptr) return false;
    const ucs_status_t status = ucp().request_check_status(pending_receive_);
    if (status == UCS_INPROGRESS) return true;
    ucp().request_free(std::exchange(pending_receive_, nullptr));
    worker_.note(status);
    return false;
  }

  StreamRequest request_;
  bool has_request_ = false;  ///< Once the pending receive has completed.
  void* pending_receive_ = nullptr;
  Worker worker_;
};

}  // namespace

StreamServer::StreamServer(const std::shared_ptr<Context>& context, const Bytes& reader_address) {
  const auto started = std::make_shared<Mailbox<std::optional<Error>>>();
  thread_ = start_thread("shardwire-ucx", [this, context, reader_address, started] {
    std::optional<RequestLoop> loop;
    try {
      address_ = loop.emplace(context, reader_address).worker().address();
    } catch (...) {
      started->push(current_error());
      return;
    }
    started->push({});
    while (!stopping_) {
      loop->serve();
      loop->worker().progress(wakeup_, -1);
    }
  });
  if (const std::optional<Error> failure = started->pop_uninterruptibly()) {
    thread_.join();
    throw Error(*failure);
  }
}

StreamServer::~StreamServer() {
  stopping_ = true;
  wakeup_.set();
  thread_.join();
}

}  // namespace shardwire::ucx
