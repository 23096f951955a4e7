#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "datapath/peer_address.hpp"
#include "transport/transport.hpp"

namespace shardwire::endpoint {

inline datapath::PeerAddress endpoint_address(VolumeId id, std::string address,
                                              std::uint64_t host) {
  return {id, std::move(address), host, "endpoint"};
}

/// What a peer needs to use a region.
struct Descriptor {
  datapath::PeerAddress owner;
  std::uint64_t id = 0;  ///< Never reused.
  /// The published memory that holds it from `offset` on. On a GPU that is a whole allocation.
  transport::RegionId region = 0;
  std::int64_t offset = 0;
  std::int64_t size = 0;
  /// A word that holds `id` until the region is closed.
  transport::RegionId word_region = 0;
  std::int64_t word_offset = 0;
  bool writable = false;
  bool on_gpu = false;
  std::int64_t start = 0;  ///< Its address in the owner's process if it is writable, or else 0.
};

/// An encoded messages::Descriptor, between the magic and the checksum.
std::string wrap_descriptor(ByteSpan body);
std::string encode_descriptor(const Descriptor& descriptor);
/// Takes any bytes. Throws InvalidArgument unless they are a whole, undamaged descriptor.
Descriptor parse_descriptor(std::string_view bytes);

}  // namespace shardwire::endpoint
