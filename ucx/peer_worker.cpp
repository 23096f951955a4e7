#include "ucx/peer_worker.hpp"

#include <utility>

#include "core/fail.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::ucx {
namespace {

/// Operations in progress. More would only wait in UCX's queues, where none can be cancelled.
constexpr int kMaxOutstanding = 256;

}  // namespace

PeerWorker::PeerWorker(std::shared_ptr<Context> context)
    : context_(std::move(context)), worker_(context_) {}

PeerWorker::~PeerWorker() {
  worker_.disconnect([this] { return outstanding_ > 0; });
  // UCX wants keys destroyed after their operations and before their endpoint. A forced close
  // allows only the first.
  for (ucp_rkey_h key : keys_) ucp().rkey_destroy(key);
}

void PeerWorker::connect(const Bytes& owner_address) {
  worker_.connect(owner_address);
  uses_stream_ = worker_.talks_over_tcp();
}

Key PeerWorker::unpack(const Bytes& packed_key, Key key) {
  if (uses_stream_) return key;
  check(ucp().ep_rkey_unpack(worker_.endpoint(), packed_key.data(), &key.handle),
        "unpack the owner's key");
  keys_.insert(key.handle);
  void* mapped = nullptr;
  if (!key.on_gpu && ucp().rkey_ptr(key.handle, key.address, &mapped) == UCS_OK) {
    key.mapped = static_cast<std::byte*>(mapped);
  }
  return key;
}

void PeerWorker::forget(const Key& key) {
  if (keys_.erase(key.handle) > 0) ucp().rkey_destroy(key.handle);
}

bool PeerWorker::advance(ActiveJob& work) {
  work.peer = this;
  const auto posted = [&] { return work.error || work.segment == work.job.segments.size(); };
  while (!posted() && outstanding_ < kMaxOutstanding && status() == UCS_OK) {
    try {
      post_next(work);
    } catch (const Error& error) {
      work.error = error;
    }
  }
  // A put that has completed has only left this process.
  if (work.job.write && posted() && status() == UCS_OK && !std::exchange(work.flushed, true)) {
    const ucp_request_param_t parameters = tracked(work);
    if (uses_stream_) {
      post_on_stream(work, {.length = 1}, &work.flush_answer, {});
    } else {
      count_pending(work, ucp().ep_flush_nbx(worker_.endpoint(), &parameters));
    }
  }
  return posted() && work.outstanding == 0 && status() == UCS_OK;
}

void PeerWorker::post_next(ActiveJob& work) {
  const transport::Segment& segment = work.job.segments[work.segment];
  const Key& key = static_cast<const PeerMemory*>(segment.source)->key();
  const transport::Memory& memory = segment.destination->memory();
  ++work.operations;
  if (key.mapped != nullptr && !work.job.write && !memory.device.is_gpu()) {
    layout::copy_on_host(segment.copy, key.mapped, memory.data,
                         work.job.large ? layout::Reuse::Later : layout::Reuse::Soon);
    ++work.segment;
    return;
  }
  if (!work.cursor) {
    if (!uses_stream_)
      work.local = static_cast<const LocalMemory*>(segment.destination)->handle(context_);
    work.cursor.emplace(segment.copy);
  }
  layout::RunCursor& cursor = *work.cursor;
  std::byte* here = memory.data + cursor.destination_offset();
  const std::uint64_t there = key.address + cursor.source_offset();
  const std::int64_t length = cursor.length();
  if (uses_stream_) {
    const auto kind = work.job.write ? StreamRequest::Kind::Put : StreamRequest::Kind::Get;
    post_on_stream(work, {kind, key.on_gpu ? 1U : 0U, there, static_cast<std::uint64_t>(length)},
                   here, memory.device);
  } else {
    ucp_request_param_t parameters = tracked(work, memory.device);
    parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    parameters.memh = work.local;
    ucp_ep_h owner = worker_.endpoint();
    count_pending(work, work.job.write
                            ? ucp().put_nbx(owner, here, length, there, key.handle, &parameters)
                            : ucp().get_nbx(owner, here, length, there, key.handle, &parameters));
  }
  cursor.advance(length);
  if (!cursor.done()) return;
  work.cursor.reset();
  ++work.segment;
}

void PeerWorker::post_on_stream(ActiveJob& work, const StreamRequest& request, std::byte* here,
                                Device device) {
  const ucp_request_param_t header = tracked(work);
  count_pending(
      work, ucp().stream_send_nbx(worker_.endpoint(), &work.stream_requests.emplace_back(request),
                                  sizeof request, &header));
  if (status() != UCS_OK) return;
  ucp_request_param_t data = tracked(work, device);
  if (request.kind == StreamRequest::Kind::Put) {
    count_pending(work, ucp().stream_send_nbx(worker_.endpoint(), here, request.length, &data));
    return;
  }
  data.cb.recv_stream = [](void* receipt, ucs_status_t status, std::size_t /*length*/, void* of) {
    on_done(receipt, status, of);
  };
  count_pending(work, worker_.receive(here, request.length, data));
}

ucp_request_param_t PeerWorker::tracked(ActiveJob& work, Device device) {
  ucp_request_param_t parameters = parameters_for(device);
  parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  parameters.user_data = &work;
  parameters.cb.send = on_done;
  return parameters;
}

void PeerWorker::on_done(void* request, ucs_status_t status, void* work) {
  ActiveJob& owner = *static_cast<ActiveJob*>(work);
  --owner.outstanding;
  --owner.peer->outstanding_;
  owner.peer->worker_.note(status);
  ucp().request_free(request);
}

void PeerWorker::count_pending(ActiveJob& work, ucs_status_ptr_t request) {
  if (!worker_.is_pending(request)) return;
  ++work.outstanding;
  ++outstanding_;
}

}  // namespace shardwire::ucx
