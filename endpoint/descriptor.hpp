#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/bytes.hpp"
#include "datapath/peer_address.hpp"
#include "endpoint/messages_generated.h"

namespace shardwire::endpoint {

inline datapath::PeerAddress endpoint_address(VolumeId id, std::string address,
                                              std::uint64_t host) {
  return {id, std::move(address), host, "endpoint"};
}

/// What a peer needs to use a region. messages.fbs explains the fields.
struct Descriptor : messages::DescriptorT {
  [[nodiscard]] datapath::PeerAddress peer() const {
    return endpoint_address(owner, address, host);
  }
  /// An address space of the owner's, and where in it the region starts.
  [[nodiscard]] std::pair<std::uint64_t, std::int64_t> place() const {
    if (start != 0) return {0, start};
    return {region, offset};
  }
  void check_writable() const;
};

using Remotes = std::vector<std::shared_ptr<const Descriptor>>;

/// The owner of all `remotes`, of which there is at least one. Refuses several, and one that `self`
/// cannot reach. `user` is what errors call the batch or queue.
datapath::PeerAddress only_peer(const Remotes& remotes, const datapath::PeerAddress& self,
                                std::string_view user);

/// An encoded messages::Descriptor, between the magic and the checksum.
std::string wrap_descriptor(ByteSpan body);
std::string encode_descriptor(const Descriptor& descriptor);
/// Takes any bytes. Throws InvalidArgument unless they are a whole, undamaged descriptor.
Descriptor parse_descriptor(std::string_view bytes);

}  // namespace shardwire::endpoint
