#pragma once

#include <cstdint>
#include <vector>

#include <infiniband/verbs.h>

#include "verbs/devices/address.hpp"
#include "verbs/devices/port_request.hpp"

namespace shardwire::verbs {

struct GidEntry {
  std::uint8_t index = 0;
  Fabric fabric = Fabric::RoceV2;
  Gid gid{};

  bool operator==(const GidEntry&) const = default;
};

/// What the driver reports of one port.
struct PortFacts {
  ibv_transport_type transport = IBV_TRANSPORT_IB;
  ibv_device_attr device{};
  ibv_port_attr port{};
  std::vector<GidEntry> gids;  ///< By rising index, without the table's holes.
};

/// The GID to use the port with: the one requested, or else the one that routes furthest. Throws
/// Unsupported, with the reason and the remedy, if the port cannot be used.
GidEntry choose_gid(const PortFacts& facts, const PortRequest& request);

}  // namespace shardwire::verbs
