#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "shardwire/strided_copy.hpp"

// The inner loops of a copy on the host, for contiguous runs of a cache line or more.
namespace shardwire::layout {

/// The two loops that a kernel runs. The others go around it.
struct Plane {
  std::int64_t run_length = 0;
  StridedCopy::Loop rows;
  StridedCopy::Loop columns;
};

using PlaneKernel = void (*)(Plane plane, const std::byte* source, std::byte* destination);

/// Both prefetch the next contiguous runs, since the processor cannot guess where they start.
struct LineKernels {
  std::string_view name;
  PlaneKernel cached;
  /// Writes past the caches where it can, which spares reading each destination line first.
  PlaneKernel streaming;
};

/// Those that this processor can run, the fastest first.
std::span<const LineKernels> line_kernels();

}  // namespace shardwire::layout
