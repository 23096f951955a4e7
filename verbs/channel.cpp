#include "verbs/channel.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "verbs/memory.hpp"
#include "verbs/wire.hpp"

namespace shardwire::verbs {

StripedChannel::StripedChannel(std::string peer, std::uint64_t owner,
                               std::vector<PortAddress> owner_ports,
                               std::vector<std::shared_ptr<Lane>> lanes)
    : peer_(std::move(peer)),
      owner_(owner),
      owner_ports_(std::move(owner_ports)),
      lanes_(std::move(lanes)) {
  model_.scatter_entries = std::ranges::min(lanes_, {}, &Lane::scatter_entries)->scatter_entries();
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
  const std::size_t index = least_busy_lane(turn);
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

std::size_t StripedChannel::least_busy_lane(std::uint64_t turn) const {
  const auto load = [&](std::size_t index) {
    return std::pair(!lanes_[index]->healthy(), lanes_[index]->backlog());
  };
  std::size_t best = turn % lanes_.size();
  for (std::size_t step = 1; step < lanes_.size(); ++step) {
    const std::size_t index = (turn + step) % lanes_.size();
    if (load(index) < load(best)) best = index;
  }
  return best;
}

}  // namespace shardwire::verbs
