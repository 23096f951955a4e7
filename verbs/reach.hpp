#pragma once

#include <compare>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include "transport/transport.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/queues/memory.hpp"

namespace shardwire::verbs {

/// How far a job's memories are from the devices that would carry it.
struct Remoteness {
  /// The source's comes first: a NIC reads through a CPU much more slowly than it writes.
  Distance source_gpu{};
  Distance destination_gpu{};
  unsigned far_hosts = 0;  ///< The ends whose host memory is on another socket.

  auto operator<=>(const Remoteness&) const = default;
  [[nodiscard]] auto from_gpus() const { return std::pair(source_gpu, destination_gpu); }
};

/// Keys that jobs are waiting for.
struct KeyRequests {
  std::set<KeyRequest> local;
  std::set<KeyRequest> owner;

  [[nodiscard]] bool empty() const { return local.empty() && owner.empty(); }
};

/// Which devices of the reader and of the owner can carry a job, and how near they are. Every
/// segment needs keys, but the first stands for all in distance. It needs the lock of the Rails.
class Reach {
 public:
  /// The job has a segment. A refusal that had not expired when it `started` holds for it.
  Reach(const transport::Job& job, Clock::time_point started);

  [[nodiscard]] Distance local_distance(std::uint32_t device) const;
  [[nodiscard]] Distance owner_distance(std::uint32_t device) const;
  [[nodiscard]] Remoteness remoteness(Distance local, Distance owner) const;
  [[nodiscard]] Remoteness remoteness(std::uint32_t local, std::uint32_t owner) const;

  [[nodiscard]] Keyed local_keyed(std::uint32_t device) const;
  [[nodiscard]] Keyed owner_keyed(std::uint32_t device) const;
  [[nodiscard]] Keyed keyed(std::uint32_t local, std::uint32_t owner) const;

  // These add the keys that are OnRequest.
  void request_local_keys(std::uint32_t device, KeyRequests& requests) const;
  void request_owner_keys(std::uint32_t device, KeyRequests& requests) const;

 private:
  Clock::time_point started_;
  const RegionKeys* first_source_;
  const RegionKeys* first_destination_;
  // Those that were not registered with every device.
  std::vector<const PeerMemory*> sources_;
  std::vector<const PinnedMemory*> destinations_;
};

}  // namespace shardwire::verbs
