#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <set>
#include <vector>

#include "gpu/memory.hpp"
#include "transport/transport.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/handshake/chunks.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/queues/refusal.hpp"

namespace shardwire::verbs {

/// Whether a device has keys for some memory, best first. Yes is final. For GPU memory,
/// Refused turns into OnRequest again.
enum class Keyed : std::uint8_t { Yes, OnRequest, Refused };

/// Local memory, registered with every open device or with some.
class PinnedMemory : public transport::Registration {
 public:
  /// Host memory, on every device or on those that `only` names. One that has failed is left out.
  /// `owner` identifies the transport to its peers.
  PinnedMemory(const Hardware& hardware, std::uint64_t owner, const transport::Memory& memory,
               transport::Access access, const std::set<const Device*>& only = {});
  /// GPU memory, with no keys yet. Peers ask for keys by `id`.
  PinnedMemory(const Hardware& hardware, std::uint64_t owner, const gpu::Allocation& allocation,
               transport::Access access, std::uint64_t id);

  /// For GPU memory and a device without keys, on one thread at a time. Without a `dmabuf` it pins
  /// by pointer, which takes nvidia-peermem. Throws Unsupported.
  void add_keys(std::uint32_t device, const gpu::Dmabuf* dmabuf);
  /// Makes a device that is OnRequest Refused for a while.
  void refuse(std::uint32_t device);

  [[nodiscard]] transport::Access access() const { return access_; }
  /// False if every device has had keys from the start.
  [[nodiscard]] bool is_partial() const { return is_partial_; }
  [[nodiscard]] Keyed keyed(std::uint32_t device, Clock::time_point when = Clock::now()) const;
  [[nodiscard]] const Chunks& local_keys(std::uint32_t device) const { return local_keys_[device]; }
  /// Of what can change in it, look only at the keys of a device that is Yes.
  [[nodiscard]] const RegionKeys& remote_keys() const { return remote_keys_; }
  [[nodiscard]] Bytes describe() const override;

 private:
  PinnedMemory(const Hardware& hardware, const transport::Memory& memory, transport::Access access,
               RegionKeys keys);

  /// Returns an errno, or 0.
  int pin(std::uint32_t index, const gpu::Dmabuf* dmabuf);

  const Hardware* hardware_;
  transport::Access access_;
  bool is_partial_ = false;
  std::vector<std::atomic<Keyed>> keyed_;
  std::vector<Chunks> local_keys_;
  mutable std::mutex mutex_;  ///< For changes to the next two. It is not held while pinning.
  std::vector<Refusal> refusals_;
  RegionKeys remote_keys_;
  std::vector<Handle<ibv_mr>> regions_;
};

class PeerMemory final : public transport::RemoteMemory {
 public:
  /// Refuses keys that do not cover exactly `size` bytes, or that do not list the device of each of
  /// the `ports`.
  PeerMemory(transport::RegionId id, std::int64_t size, const transport::LinkModel& model,
             RegionKeys keys, const std::vector<PortAddress>& ports);

  [[nodiscard]] const RegionKeys& keys() const { return keys_; }
  [[nodiscard]] bool is_partial() const { return is_partial_; }
  // These two need the lock of the channel's Rails.
  [[nodiscard]] Keyed keyed(std::uint32_t device, Clock::time_point when) const;
  /// Takes the owner's answer for a device. Keys that do not fit count as a refusal.
  void settle(std::uint32_t device, const Chunks& chunks) const;

 private:
  mutable RegionKeys keys_;  ///< Jobs name their memory as const.
  mutable std::vector<Refusal> refusals_;
  bool is_partial_;
};

}  // namespace shardwire::verbs
