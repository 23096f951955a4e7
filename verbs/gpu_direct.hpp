#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "gpu/memory.hpp"
#include "verbs/queues/memory.hpp"
#include "verbs/queues/poller.hpp"

namespace shardwire::verbs {

/// Registers GPU memory with every open device, by a mechanism that has passed a trial transfer.
class GpuDirect : Immovable {
 public:
  struct Registered {
    std::unique_ptr<PinnedMemory> memory;
    std::string_view mechanism;  ///< "dmabuf" or "nvidia-peermem".
  };

  GpuDirect(const Hardware& hardware, Poller& poller, std::uint64_t owner)
      : hardware_(&hardware), poller_(&poller), owner_(owner) {}

  /// Throws Unsupported, with the reasons and the remedy, if no mechanism reaches the memory.
  Registered register_memory(const transport::Memory& memory, transport::Access access);

 private:
  enum class Mechanism : std::uint8_t { Dmabuf, Peermem };

  [[nodiscard]] std::unique_ptr<PinnedMemory> pin(const gpu::Allocation& allocation,
                                                  Mechanism mechanism,
                                                  transport::Access access) const;
  /// Throws if the mechanism fails between the GPU and any device. Each is tried only once.
  void prove(shardwire::Device gpu, Mechanism mechanism);
  /// Returns what failed, if anything. Throws if the trial itself could not be set up.
  std::optional<std::string> try_all_devices(shardwire::Device gpu, Mechanism mechanism);

  const Hardware* hardware_;
  Poller* poller_;
  std::uint64_t owner_;
  std::mutex mutex_;
  /// Kept, because freeing GPU memory waits for all work on the GPU.
  std::map<shardwire::Device, std::shared_ptr<std::byte>> trial_blocks_;
  std::map<std::pair<shardwire::Device, Mechanism>, std::optional<std::string>> failures_;
};

}  // namespace shardwire::verbs
