#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/metrics/meters.hpp"
#include "datapath/memory/arena.hpp"
#include "datapath/memory/gpu_regions.hpp"
#include "datapath/memory/staging.hpp"
#include "datapath/peers/peer.hpp"
#include "datapath/peers/source_health.hpp"
#include "net/rpc/listener.hpp"

namespace shardwire::datapath {

class Changes;
class Packer;

/// The data path, which knows no keys, versions or registry: it registers memory, serves what is
/// published, and reaches other processes for a PeerBatch to read from.
class DataPath : Immovable {
 public:
  explicit DataPath(const TransportOptions& options);
  ~DataPath();

  /// Needed only to publish memory before `listen`. Returns `address`.
  net::HostPort will_listen(const net::HostPort& address);
  /// Starts serving. Requests that are not about memory go to the sessions of `above`.
  void listen(const net::HostPort& address, net::SessionFactory above = {});
  /// Its `address` is empty until it listens.
  [[nodiscard]] const PeerAddress& address() const { return address_; }

  /// For host memory; a GPU's goes through `gpu_regions`.
  std::shared_ptr<Region> register_memory(std::byte* data, std::int64_t size, Access access,
                                          std::shared_ptr<RemapWatch> watch = {});
  /// Lets readers ask for deltas by these, for as long as they live.
  void offer_changes(const std::shared_ptr<const Changes>& changes);
  /// A connection to the peer, dialled if there is none. It does not wait.
  std::shared_ptr<Peer> peer(const PeerAddress& address);

  [[nodiscard]] const net::Network& network() const { return network_; }
  [[nodiscard]] const std::shared_ptr<Transports>& transports() const { return transports_; }
  /// Published memory that readers on this host can map.
  Arena& volume_memory(Device device = {});
  GpuRegions& gpu_regions() { return gpu_regions_; }
  /// Registered memory for small things that this process reads, such as generation words.
  Arena& scratch() { return scratch_; }
  StagingPool& staging() { return staging_; }
  SourceHealth& health() { return health_; }

  /// Frees the slots, volume memory and kernels' tables that nothing is using, and closes idle
  /// mappings of peers' GPU memory. All come back on demand. It may wait for peers and for a GPU's
  /// work, so a reactor's thread must not call it.
  void release_idle_memory();

  void read_out(MetricList& list) const;
  /// Ends all connections and threads. No Transfer may be running.
  void close();

 private:
  net::Network network_;
  std::shared_ptr<Transports> transports_;
  PeerAddress address_;
  GpuRegions gpu_regions_;
  Arena scratch_;
  StagingPool staging_;
  SourceHealth health_;
  std::shared_ptr<Packer> packer_;
  std::once_flag placed_;
  std::shared_ptr<net::Listener> listener_;

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::map<Device, Arena> volume_memory_;
  std::unordered_map<VolumeId, std::shared_ptr<Peer>> peers_;
};

}  // namespace shardwire::datapath
