#pragma once

#include <span>

#include "core/tensor/block_fp8.hpp"
#include "net/rpc/reactor.hpp"

namespace shardwire::engine {

/// Runs one pass over rectangles in host memory, on the reactor's threads as well as this one.
void quantize_on_host(std::span<const fp8::Rectangle> rectangles, fp8::ScaleRule rule,
                      fp8::Pass pass, std::span<fp8::Magnitude> maxima, net::Reactor& reactor);

}  // namespace shardwire::engine
