#include "verbs/channel.hpp"

#include <utility>

#include "core/fail.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/queues/memory.hpp"

namespace shardwire::verbs {

StripedChannel::StripedChannel(std::string peer, std::uint64_t owner,
                               std::vector<PortAddress> owner_ports, std::shared_ptr<Rails> rails)
    : peer_(std::move(peer)),
      owner_(owner),
      owner_ports_(std::move(owner_ports)),
      rails_(std::move(rails)) {}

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

}  // namespace shardwire::verbs
