#include "gpu/quantize.hpp"

#include <bit>
#include <limits>
#include <vector>

#include "core/fail.hpp"
#include "gpu/kernels/quantize.hpp"
#include "gpu/launch.hpp"

namespace shardwire::gpu {

void quantize(Device device, std::span<const fp8::Rectangle> rectangles, fp8::ScaleRule rule,
              fp8::Pass pass, std::span<fp8::Magnitude> maxima) {
  Queue::run(device, [&](Queue& queue) {
    // In both passes, since the table also has the entries of other devices.
    std::byte* maxima_there = queue.upload(maxima);
    std::vector<QuantizeJob> jobs;
    std::int64_t blocks = 0;
    for (const fp8::Rectangle& rectangle : rectangles) {
      jobs.push_back({rectangle, rule, pass, static_cast<std::uint32_t>(blocks),
                      std::bit_cast<std::uint64_t>(maxima_there)});
      blocks += rectangle.pieces();
    }
    if (blocks > std::numeric_limits<std::int32_t>::max()) {
      fail(ErrorCode::LimitExceeded, "a GPU cannot quantise {} blocks at once; use larger ones",
           blocks);
    }
    queue.launch(Kernel::Quantize, std::move(jobs), blocks);
    if (pass == fp8::Pass::Measure) queue.copy(maxima.data(), maxima_there, maxima.size_bytes());
  });
}

}  // namespace shardwire::gpu
