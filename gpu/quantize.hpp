#pragma once

#include <span>

#include "core/tensor/block_fp8.hpp"
#include "shardwire/device.hpp"

namespace shardwire::gpu {

/// Runs one pass over rectangles on a GPU, with one kernel launch. `maxima` is the table of largest
/// magnitudes, on the host. The pass has finished when this returns or throws.
void quantize(Device device, std::span<const fp8::Rectangle> rectangles, fp8::ScaleRule rule,
              fp8::Pass pass, std::span<fp8::Magnitude> maxima);

}  // namespace shardwire::gpu
