#pragma once

#include <cstdint>
#include <string>
#include <string_view>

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
};

/// An encoded messages::Descriptor, between the magic and the checksum.
std::string wrap_descriptor(ByteSpan body);
std::string encode_descriptor(const Descriptor& descriptor);
/// Takes any bytes. Throws InvalidArgument unless they are a whole, undamaged descriptor.
Descriptor parse_descriptor(std::string_view bytes);

}  // namespace shardwire::endpoint
