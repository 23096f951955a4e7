#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "core/log.hpp"
#include "gpu/memory.hpp"
#include "verbs/queues/memory.hpp"
#include "verbs/queues/poller.hpp"

namespace shardwire::verbs {

/// Registers GPU memory with the nearest devices that work, and with others on request. Each device
/// uses a mechanism that has passed a trial transfer with that GPU. Any thread may call it.
class GpuDirect : Immovable {
 public:
  struct Registered {
    std::unique_ptr<PinnedMemory> memory;
    std::string path;  ///< As in "dmabuf, through mlx5_2".
  };

  GpuDirect(const Hardware& hardware, Poller& poller, std::uint64_t owner)
      : hardware_(&hardware), poller_(&poller), owner_(owner) {}

  /// Throws Unsupported, with the reasons and the remedy, if no device reaches the memory.
  Registered register_memory(const transport::Memory& memory, transport::Access access);

  /// Registers memory with a device that was OnRequest, or rules that device out.
  void add_keys(const KeyRequest& request);
  /// The same for a peer, which gets the keys of published memory alone.
  KeyReply serve_keys(const KeyRequest& request);

 private:
  enum class Mechanism : std::uint8_t { Dmabuf, Peermem };
  class Pinning;
  class Listed;
  struct Entry;

  std::shared_ptr<Entry> find(std::uint64_t id);
  /// Needs the entry's lock.
  void extend(const Entry& entry, std::uint32_t device);
  /// Throws Unsupported if the device is down, or neither mechanism works.
  Mechanism pin(Pinning& pinning, std::uint32_t device);
  /// Throws if the mechanism fails between the GPU and the device. Each is tried only once.
  void prove(shardwire::Device gpu, std::uint32_t device, Mechanism mechanism);
  /// Returns what failed, if anything. Throws if the trial itself could not be set up.
  std::optional<std::string> try_out(shardwire::Device gpu, std::uint32_t device,
                                     Mechanism mechanism);

  const Hardware* hardware_;
  Poller* poller_;
  std::uint64_t owner_;
  OnceLog warnings_;

  std::mutex entries_mutex_;
  std::map<std::uint64_t, std::shared_ptr<Entry>> entries_;  ///< By `RegionKeys::id`.
  std::atomic<std::uint64_t> last_id_ = 0;

  std::mutex trials_mutex_;
  /// Kept, because freeing GPU memory waits for all work on the GPU.
  std::map<shardwire::Device, std::shared_ptr<std::byte>> trial_blocks_;
  std::map<std::tuple<shardwire::Device, std::uint32_t, Mechanism>, std::optional<std::string>>
      failures_;
};

}  // namespace shardwire::verbs
