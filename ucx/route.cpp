#include "ucx/route.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::ucx {
namespace {

/// Operations in progress. More would only wait in UCX's queues, where none can be cancelled.
constexpr int kMaxOutstanding = 256;
constexpr std::chrono::seconds kCloseLimit{1};

}  // namespace

Route::Route(std::shared_ptr<Context> context, const Bytes& owner_address)
    : context_(std::move(context)), worker_(context_) {
  ucp_ep_params_t parameters{};
  parameters.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                          UCP_EP_PARAM_FIELD_ERR_HANDLER;
  parameters.address = reinterpret_cast<const ucp_address_t*>(owner_address.data());
  parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  parameters.err_handler.arg = this;
  parameters.err_handler.cb = [](void* route, ucp_ep_h /*endpoint*/, ucs_status_t status) {
    static_cast<Route*>(route)->status_ = status;
  };
  check(ucp().ep_create(worker_.get(), &parameters, &endpoint_), "create an endpoint");
}

Route::~Route() {
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
  ucs_status_ptr_t closing = ucp().ep_close_nbx(endpoint_, &parameters);
  const auto busy = [&] {
    return outstanding_ > 0 ||
           (UCS_PTR_IS_PTR(closing) && ucp().request_check_status(closing) == UCS_INPROGRESS);
  };
  // This lets UCX free its requests. What stops their writes for certain is the worker's end.
  const auto limit = Clock::now() + kCloseLimit;
  while (busy() && Clock::now() < limit) {
    if (ucp().worker_progress(worker_.get()) == 0) std::this_thread::yield();
  }
  if (UCS_PTR_IS_PTR(closing)) ucp().request_free(closing);
  for (ucp_rkey_h key : keys_) ucp().rkey_destroy(key);
}

Key Route::unpack(const Bytes& packed_key, std::uint64_t address) {
  Key key{.address = address};
  check(ucp().ep_rkey_unpack(endpoint_, packed_key.data(), &key.handle), "unpack the owner's key");
  keys_.insert(key.handle);
  if (void* mapped = nullptr; ucp().rkey_ptr(key.handle, address, &mapped) == UCS_OK) {
    key.mapped = static_cast<std::byte*>(mapped);
  }
  return key;
}

void Route::forget(const Key& key) {
  if (keys_.erase(key.handle) > 0) ucp().rkey_destroy(key.handle);
}

bool Route::advance(Work& work) {
  work.route = this;
  const auto posted = [&] { return work.error || work.segment == work.job.segments.size(); };
  while (!posted() && outstanding_ < kMaxOutstanding && status_ == UCS_OK) {
    try {
      post_next(work);
    } catch (const Error& error) {
      work.error = error;
    }
  }
  // A put that has completed has only left this process.
  if (work.job.write && posted() && status_ == UCS_OK && !std::exchange(work.flushed, true)) {
    const ucp_request_param_t parameters = tracked(work);
    account(work, ucp().ep_flush_nbx(endpoint_, &parameters));
  }
  return posted() && work.outstanding == 0 && status_ == UCS_OK;
}

void Route::post_next(Work& work) {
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
    work.local = static_cast<const LocalMemory*>(segment.destination)->handle(context_);
    work.cursor.emplace(segment.copy);
  }
  layout::RunCursor& cursor = *work.cursor;
  ucp_request_param_t parameters = tracked(work);
  parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memh = work.local;
  parameters.memory_type = memory_type(memory.device);
  std::byte* here = memory.data + cursor.destination_offset();
  const std::uint64_t there = key.address + cursor.source_offset();
  const std::int64_t length = cursor.length();
  account(work, work.job.write
                    ? ucp().put_nbx(endpoint_, here, length, there, key.handle, &parameters)
                    : ucp().get_nbx(endpoint_, here, length, there, key.handle, &parameters));
  cursor.advance(length);
  if (!cursor.done()) return;
  work.cursor.reset();
  ++work.segment;
}

ucp_request_param_t Route::tracked(Work& work) {
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA;
  parameters.user_data = &work;
  parameters.cb.send = [](void* request, ucs_status_t status, void* tracked_work) {
    Work& ended = *static_cast<Work*>(tracked_work);
    --ended.outstanding;
    --ended.route->outstanding_;
    if (status != UCS_OK) ended.route->status_ = status;
    ucp().request_free(request);
  };
  return parameters;
}

void Route::account(Work& work, ucs_status_ptr_t request) {
  worker_.stay_awake();
  if (UCS_PTR_IS_ERR(request)) {
    status_ = UCS_PTR_STATUS(request);
  } else if (request != nullptr) {
    ++work.outstanding;
    ++outstanding_;
  }
}

}  // namespace shardwire::ucx
