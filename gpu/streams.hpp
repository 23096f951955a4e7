#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "shardwire/device.hpp"

namespace shardwire::gpu {

/// The GPU whose streams may be using this memory: the one that holds it or has pinned it, if any.
Device user_of(const void* data);

/// CUDA events, by GPU.
using Events = std::map<Device, std::vector<std::shared_ptr<void>>>;

/// Marks the work that was launched so far on `streams`, for a call that goes on in the background.
/// It leaves out a GPU on which that fails, which `await_streams` then reports.
Events record_events(const std::set<Device>& gpus, const CudaStreams& streams);

/// Returns once the work that was launched so far on those GPUs has finished: that before the
/// events of `launched`, or else that of their `streams`, or all of it where none is named.
void await_streams(const std::set<Device>& gpus, const CudaStreams& streams,
                   const Deadline& deadline, const Events& launched = {});

/// Gives `launch` a CUstream, in the device's context, that waits for no other. Returns, or throws,
/// only once what was launched has finished.
void run_on_own_stream(Device device, const std::function<void(void*)>& launch);

}  // namespace shardwire::gpu
