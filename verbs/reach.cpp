#include "verbs/reach.hpp"

#include <algorithm>

namespace shardwire::verbs {
namespace {

template <class Memory>
void add_if_partial(std::vector<const Memory*>& memories, const Memory* memory) {
  if (memory->is_partial() && (memories.empty() || memories.back() != memory)) {
    memories.push_back(memory);
  }
}

template <class Memory>
Keyed worst_keyed(const std::vector<const Memory*>& memories, std::uint32_t device,
                  Clock::time_point when) {
  Keyed worst = Keyed::Yes;
  for (const Memory* memory : memories) worst = std::max(worst, memory->keyed(device, when));
  return worst;
}

/// Host memory is as fast from any NIC of its socket.
Distance distance_of(const RegionKeys& memory, std::uint32_t device) {
  const Distance distance = memory.distances[device];
  return memory.on_gpu ? distance : std::max(distance, Distance::SameSocket);
}

}  // namespace

Reach::Reach(const transport::Job& job, Clock::time_point started)
    : started_(started),
      first_source_(&static_cast<const PeerMemory*>(job.segments.front().source)->keys()),
      first_destination_(
          &static_cast<const PinnedMemory*>(job.segments.front().destination)->remote_keys()) {
  for (const transport::Segment& segment : job.segments) {
    add_if_partial(sources_, static_cast<const PeerMemory*>(segment.source));
    add_if_partial(destinations_, static_cast<const PinnedMemory*>(segment.destination));
  }
}

Distance Reach::local_distance(std::uint32_t device) const {
  return distance_of(*first_destination_, device);
}

Distance Reach::owner_distance(std::uint32_t device) const {
  return distance_of(*first_source_, device);
}

Remoteness Reach::remoteness(Distance local, Distance owner) const {
  Remoteness sum;
  const auto add = [&](const RegionKeys& memory, Distance distance, Distance& from_gpu) {
    if (memory.on_gpu) from_gpu = distance;
    if (!memory.on_gpu && distance == Distance::Far) ++sum.far_hosts;
  };
  add(*first_source_, owner, sum.source_gpu);
  add(*first_destination_, local, sum.destination_gpu);
  return sum;
}

Remoteness Reach::remoteness(std::uint32_t local, std::uint32_t owner) const {
  return remoteness(local_distance(local), owner_distance(owner));
}

Keyed Reach::local_keyed(std::uint32_t device) const {
  return worst_keyed(destinations_, device, started_);
}

Keyed Reach::owner_keyed(std::uint32_t device) const {
  return worst_keyed(sources_, device, started_);
}

Keyed Reach::keyed(std::uint32_t local, std::uint32_t owner) const {
  return std::max(local_keyed(local), owner_keyed(owner));
}

void Reach::request_local_keys(std::uint32_t device, KeyRequests& requests) const {
  for (const PinnedMemory* memory : destinations_) {
    if (memory->keyed(device, started_) != Keyed::OnRequest) continue;
    requests.local.insert({memory->remote_keys().id, device});
  }
}

void Reach::request_owner_keys(std::uint32_t device, KeyRequests& requests) const {
  for (const PeerMemory* memory : sources_) {
    if (memory->keyed(device, started_) == Keyed::OnRequest)
      requests.owner.insert({memory->keys().id, device});
  }
}

}  // namespace shardwire::verbs
