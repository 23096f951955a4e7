#pragma once

#include <compare>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/export.h"

namespace shardwire {

/// Where memory lies: on the host, or on a GPU.
struct SHARDWIRE_API Device {
  int cuda_index = -1;  ///< As CUDA numbers the GPUs of this process. -1 is the host.

  static constexpr Device cuda(int index = 0) { return {index}; }
  /// Takes "cpu", "cuda" and "cuda:N".
  static Device parse(std::string_view text);

  [[nodiscard]] constexpr bool is_gpu() const { return cuda_index >= 0; }
  auto operator<=>(const Device&) const = default;
};

/// As in PyTorch: "cpu" or "cuda:N".
SHARDWIRE_API std::string to_string(Device device);

/// Asks the CUDA driver, if this process uses it. Pinned memory is the host's.
SHARDWIRE_API Device device_of(const void* data);

/// A stream and its GPU, in a form that needs no CUDA header.
struct CudaStream {
  Device device{};
  void* handle = nullptr;  ///< A cudaStream_t. Null is the device's legacy default stream.
};

/// The streams that have produced, or still use, the tensors of a call. The call waits for their
/// work first. On a GPU for which no stream is named, it waits for all work, which for a call
/// in the background may include work that is launched after it.
using CudaStreams = std::vector<CudaStream>;

}  // namespace shardwire
