#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "gpu/memory.hpp"
#include "transport/transport.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/handshake/chunks.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::verbs {

/// Local memory, registered with every open device or with some.
class PinnedMemory final : public transport::Registration {
 public:
  /// `owner` identifies the transport to its peers. GPU memory without a `dmabuf` is pinned by its
  /// pointer, which takes nvidia-peermem. If `only` names devices, the others get no keys.
  PinnedMemory(const Hardware& hardware, std::uint64_t owner, const transport::Memory& memory,
               transport::Access access, const gpu::Dmabuf* dmabuf = nullptr,
               const std::set<const Device*>& only = {});

  [[nodiscard]] const Chunks& local_keys(std::uint32_t device) const { return local_keys_[device]; }
  [[nodiscard]] const RegionKeys& remote_keys() const { return remote_keys_; }
  [[nodiscard]] Bytes describe() const override;

 private:
  /// Returns an errno, or 0.
  int pin(const Device& device, const gpu::Dmabuf* dmabuf);

  transport::Access access_;
  std::vector<Chunks> local_keys_;
  RegionKeys remote_keys_;
  std::vector<Handle<ibv_mr>> regions_;
};

class PeerMemory final : public transport::RemoteMemory {
 public:
  /// Refuses keys that do not cover exactly `size` bytes on the device of each of the `ports`.
  PeerMemory(transport::RegionId id, std::int64_t size, const transport::LinkModel& model,
             RegionKeys keys, const std::vector<PortAddress>& ports);

  [[nodiscard]] const RegionKeys& keys() const { return keys_; }

 private:
  RegionKeys keys_;
};

}  // namespace shardwire::verbs
