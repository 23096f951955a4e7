#include "gpu/streams.hpp"

#include <algorithm>
#include <memory>
#include <vector>

#include "core/concurrency/backoff.hpp"
#include "core/concurrency/mailbox.hpp"
#include "core/concurrency/thread_pool.hpp"
#include "core/fail.hpp"
#include "gpu/driver.hpp"
#include "gpu/pool.hpp"

namespace shardwire::gpu {
namespace {

constexpr Backoff kPolling{Seconds(20e-6), Seconds(500e-6)};

struct OwnStream {
  CUstream handle = nullptr;
};

/// Needs the device's context, which is what a default stream then answers with.
bool is_on(const CudaStream& stream, Device device) {
  if (stream.device.is_gpu()) return stream.device == device;
  CUcontext context = nullptr;
  check(driver().stream_context(static_cast<CUstream>(stream.handle), &context),
        "find the GPU of the stream that was named");
  return context == primary_context(device);
}

/// An event, unlike the stream itself, does not wait for work that is launched later.
std::shared_ptr<void> record_event(Device device, CUstream stream) {
  CUevent created = nullptr;
  check(driver().create_event(&created, CU_EVENT_DISABLE_TIMING), "create a CUDA event");
  std::shared_ptr<void> event(created, [context = primary_context(device)](CUevent recorded) {
    clean_up_in(context, [&] { driver().destroy_event(recorded); });
  });
  check(driver().record_event(created, stream), "wait for the stream that was named");
  return event;
}

/// None if all of its work must be waited for.
std::vector<std::shared_ptr<void>> record_on(Device device, const CudaStreams& streams) {
  const ContextScope scope(device);
  std::vector<std::shared_ptr<void>> events;
  for (const CudaStream& stream : streams) {
    if (!is_on(stream, device)) continue;
    // The per-thread stream is another one here, if this call runs in the background.
    if (stream.handle == CU_STREAM_PER_THREAD) return {};
    events.push_back(record_event(device, static_cast<CUstream>(stream.handle)));
  }
  return events;
}

void await_event(CUevent event, const Deadline& deadline) {
  for (Backoff backoff = kPolling;;) {
    if (const CUresult result = driver().query_event(event); result != CUDA_ERROR_NOT_READY) {
      check(result, "wait for earlier work on the GPU");
      return;
    }
    deadline.check("waiting for earlier work on the GPU");
    deadline.sleep(backoff.next());
  }
}

/// The driver's wait cannot be cut short, so another thread makes it.
void await_all_work(Device device, const Deadline& deadline) {
  // Never destroyed: one of its threads may be stuck behind a kernel at exit.
  static auto* const waiters = new ThreadPool("shardwire-gpu", 64);
  const auto results = std::make_shared<Mailbox<std::optional<Error>>>();
  waiters->submit([device, results] {
    try {
      const ContextScope scope(device);
      check(driver().synchronize_context(), "wait for earlier work on the GPU");
      results->push({});
    } catch (...) {
      results->push(current_error());
    }
  });
  if (const auto failure = results->pop(deadline, "waiting for earlier work on the GPU"))
    throw Error(*failure);
}

}  // namespace

Events record_events(const std::set<Device>& gpus, const CudaStreams& streams) {
  Events events;
  for (const Device device : gpus) {
    attempt([&] { events.emplace(device, record_on(device, streams)); });
  }
  return events;
}

void await_streams(const std::set<Device>& gpus, const CudaStreams& streams,
                   const Deadline& deadline, const Events& launched) {
  for (const Device device : gpus) {
    const auto events =
        launched.contains(device) ? launched.at(device) : record_on(device, streams);
    if (events.empty()) await_all_work(device, deadline);
    const ContextScope scope(device);
    for (const auto& event : events) await_event(static_cast<CUevent>(event.get()), deadline);
  }
}

void run_on_own_stream(Device device, const std::function<void(void*)>& launch) {
  const ContextScope scope(device);
  const auto stream = borrow<OwnStream>(device);
  if (stream->handle == nullptr) {
    // Readers wait for these short copies, which must not queue behind a training step.
    int lowest = 0;
    int highest = 0;
    check(driver().priority_range(&lowest, &highest), "query stream priorities");
    check(driver().create_stream(&stream->handle, CU_STREAM_NON_BLOCKING, highest),
          "create a CUDA stream");
  }
  try {
    launch(stream->handle);
  } catch (...) {
    driver().synchronize_stream(stream->handle);
    throw;
  }
  check(driver().synchronize_stream(stream->handle), "finish a copy on the GPU");
}

}  // namespace shardwire::gpu
