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

/// Registers GPU memory with every open device, in a way that has been seen to carry bytes.
class GpuDirect : Immovable {
 public:
  struct Registered {
    std::unique_ptr<PinnedMemory> memory;
    std::string_view way;  ///< "dmabuf" or "nvidia-peermem".
  };

  GpuDirect(const Hardware& hardware, Poller& poller, std::uint64_t owner)
      : hardware_(&hardware), poller_(&poller), owner_(owner) {}

  /// Throws Unsupported, with the reasons and the remedy, if no way reaches the memory.
  Registered register_memory(const transport::Memory& memory, transport::Access access);

 private:
  enum class Way : std::uint8_t { Dmabuf, Peermem };

  [[nodiscard]] std::unique_ptr<PinnedMemory> pin(const gpu::Allocation& allocation, Way way,
                                                  transport::Access access) const;
  /// Throws if that way fails between the GPU and any device. Each is tried only once.
  void prove(shardwire::Device gpu, Way way);
  /// Returns what failed, if anything. Throws if the trial itself could not be set up.
  std::optional<std::string> try_all_devices(shardwire::Device gpu, Way way);

  const Hardware* hardware_;
  Poller* poller_;
  std::uint64_t owner_;
  std::mutex mutex_;
  /// Kept, because freeing GPU memory waits for all work on the GPU.
  std::map<shardwire::Device, std::shared_ptr<std::byte>> trial_blocks_;
  std::map<std::pair<shardwire::Device, Way>, std::optional<std::string>> failures_;
};

}  // namespace shardwire::verbs
