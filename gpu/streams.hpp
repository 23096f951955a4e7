#pragma once

#include <functional>
#include <set>

#include "core/concurrency/deadline.hpp"
#include "shardwire/device.hpp"

namespace shardwire::gpu {

/// The GPU whose streams may be using this memory: the one that holds it or has pinned it, if any.
Device user_of(const void* data);

/// Returns once the work that was launched so far on those GPUs has finished: that of their
/// `streams`, or all of it where none is named.
void await_streams(const std::set<Device>& gpus, const CudaStreams& streams,
                   const Deadline& deadline);

/// Gives `launch` a CUstream, in the device's context, that waits for no other. Returns, or throws,
/// only once what was launched has finished.
void run_on_own_stream(Device device, const std::function<void(void*)>& launch);

}  // namespace shardwire::gpu
