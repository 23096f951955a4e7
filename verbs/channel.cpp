#include "verbs/channel.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/fail.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/queues/memory.hpp"

namespace shardwire::verbs {
namespace {

constexpr int kJobsForEachLane = 2;

// A GPU's link is no faster than one NIC, so further NICs would only load the links between them.
// Host memory can feed them all: a far one takes a job once the near ones have twice its backlog.
auto lane_cost(const Lane& lane, const transport::Segment& segment) {
  unsigned from_gpus = 0;
  unsigned from_hosts = 0;
  const auto add = [&](const RegionKeys& memory, std::uint32_t device) {
    (memory.on_gpu ? from_gpus : from_hosts) += static_cast<unsigned>(memory.distances[device]);
  };
  add(static_cast<const PeerMemory*>(segment.source)->keys(), lane.rules().remote_device);
  add(static_cast<const PinnedMemory*>(segment.destination)->remote_keys(),
      lane.rules().local_device);
  return std::tuple(!lane.healthy(), from_gpus, (lane.backlog() + 1) << from_hosts, from_hosts);
}

}  // namespace

StripedChannel::StripedChannel(std::string peer, std::uint64_t owner,
                               std::vector<PortAddress> owner_ports,
                               std::vector<std::shared_ptr<Lane>> lanes)
    : peer_(std::move(peer)),
      owner_(owner),
      owner_ports_(std::move(owner_ports)),
      lanes_(std::move(lanes)) {
  model_.scatter_entries = std::ranges::min(lanes_, {}, &Lane::scatter_entries)->scatter_entries();
  model_.window = std::max(model_.window, kJobsForEachLane * static_cast<int>(lanes_.size()));
  // Reconnecting makes the owner drop all its queue pairs, so the good lanes would go unanswered.
  for (const auto& lane : lanes_) lane->tie_to(lanes_);
}

std::vector<std::shared_ptr<transport::RemoteMemory>> StripedChannel::import(
    std::span<const transport::RegionDescription> regions, const Deadline& /*deadline*/) {
  std::vector<std::shared_ptr<transport::RemoteMemory>> imported;
  imported.reserve(regions.size());
  for (const transport::RegionDescription& region : regions) {
    RegionKeys keys = decode_region(region.details);
    if (keys.owner != owner_) {
      fail(ErrorCode::PeerLost, "region {} was published by another process than the one at {} now",
           region.id, peer_);
    }
    imported.push_back(std::make_shared<PeerMemory>(region.id, region.size, model_, std::move(keys),
                                                    owner_ports_));
  }
  return imported;
}

transport::JobId StripedChannel::read(transport::Job job) {
  const std::uint64_t turn = ++jobs_;
  const std::size_t index = best_lane(job, turn);
  const transport::JobId id = (turn * lanes_.size()) + index;
  // Once the job has ended, another thread may destroy this channel.
  const std::shared_ptr<Lane> lane = lanes_[index];
  lane->read(id, std::move(job));
  return id;
}

void StripedChannel::cancel(transport::JobId job) {
  const std::shared_ptr<Lane> lane = lanes_[job % lanes_.size()];
  lane->cancel(job);
}

bool StripedChannel::healthy() const {
  return std::ranges::all_of(lanes_, &Lane::healthy);
}

std::size_t StripedChannel::best_lane(const transport::Job& job, std::uint64_t turn) const {
  std::size_t best = turn % lanes_.size();
  if (job.segments.empty()) return best;
  auto lowest = lane_cost(*lanes_[best], job.segments.front());
  for (std::size_t step = 1; step < lanes_.size(); ++step) {
    const std::size_t index = (turn + step) % lanes_.size();
    if (const auto cost = lane_cost(*lanes_[index], job.segments.front()); cost < lowest) {
      best = index;
      lowest = cost;
    }
  }
  return best;
}

}  // namespace shardwire::verbs
