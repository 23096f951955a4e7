#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

#include "core/concurrency/thread_pool.hpp"
#include "core/log.hpp"
#include "gpu/memory.hpp"
#include "verbs/queues/memory.hpp"
#include "verbs/queues/poller.hpp"
#include "verbs/queues/refusal.hpp"

namespace shardwire::verbs {

/// Registers GPU memory with the nearest devices that work, and with others on request. Each device
/// uses a mechanism that has passed a trial transfer with that GPU. Any thread may call it.
class GpuDirect : Immovable {
 public:
  struct Registered {
    std::unique_ptr<PinnedMemory> memory;
    std::string path;  ///< As in "dmabuf, through mlx5_2".
  };

  GpuDirect(const Hardware& hardware, Poller& poller, std::uint64_t owner);

  /// Throws Unsupported, with the reasons and the remedy, if no device reaches the memory.
  Registered register_memory(const transport::Memory& memory, transport::Access access);

  /// Registers memory with a device that was OnRequest, or refuses that device for a while.
  void add_keys(const KeyRequest& request);
  /// The same for a peer, which gets the keys of published memory alone. It does not block: the
  /// work is done in the background, and until then the reply is pending.
  KeyReply serve_keys(const KeyRequest& request);

 private:
  enum class Mechanism : std::uint8_t { Dmabuf, Peermem };
  class Pinning;
  class Listed;
  struct Entry;
  struct Trial {
    bool has_passed = false;
    std::string failure;
    Refusal refusal;
  };
  using TrialKey = std::tuple<shardwire::Device, std::uint32_t, Mechanism>;

  std::shared_ptr<Entry> find(std::uint64_t id);
  void extend(Entry& entry, std::uint32_t device);
  /// Calls `add` with each mechanism that passes its trial, until it does not throw. Throws
  /// Unsupported if the device is down, or neither works.
  Mechanism pin(shardwire::Device gpu, std::uint32_t device,
                const std::function<void(Mechanism)>& add);
  /// Throws if the mechanism fails between the GPU and the device. Only a failed trial is repeated.
  void prove(shardwire::Device gpu, std::uint32_t device, Mechanism mechanism);
  /// False if a trial is due. Throws if the last one failed a short while ago.
  bool is_proven(const TrialKey& key);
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

  std::mutex trials_mutex_;  ///< Held throughout a trial.
  /// Kept, because freeing GPU memory waits for all work on the GPU.
  std::map<shardwire::Device, std::shared_ptr<std::byte>> trial_blocks_;
  std::mutex results_mutex_;
  std::map<TrialKey, Trial> results_;

  ThreadPool pinners_;  ///< Last, so that its work ends before the rest is destroyed.
};

}  // namespace shardwire::verbs
