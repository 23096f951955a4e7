#include "gpu/quantize.hpp"

#include <bit>
#include <limits>
#include <vector>

#include "core/fail.hpp"
#include "gpu/kernels/quantize.hpp"
#include "gpu/launch.hpp"
#include "gpu/pool.hpp"
#include "gpu/streams.hpp"

namespace shardwire::gpu {

void quantize(Device device, std::span<const fp8::Rectangle> rectangles, fp8::ScaleRule rule,
              fp8::Pass pass, std::span<fp8::Magnitude> maxima) {
  const std::size_t jobs_size = rectangles.size() * sizeof(QuantizeJob);
  const auto room = borrow<TableRoom>(device);
  std::byte* table = room->reserve(device, jobs_size + maxima.size_bytes());
  std::byte* maxima_there = table + jobs_size;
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
  run_on_own_stream(device, [&](void* stream) {
    queue_copy(table, jobs.data(), jobs_size, stream);
    // In both passes, since the table also has the entries of other devices.
    queue_copy(maxima_there, maxima.data(), maxima.size_bytes(), stream);
    queue_kernel(
        device, kQuantizeKernelName,
        {table, static_cast<std::uint32_t>(jobs.size()), static_cast<std::uint32_t>(blocks)},
        stream);
    if (pass == fp8::Pass::Measure) {
      queue_copy(maxima.data(), maxima_there, maxima.size_bytes(), stream);
    }
  });
}

}  // namespace shardwire::gpu
