#pragma once

#include <cstdint>
#include <vector>

#include "net/address.hpp"

namespace shardwire::net {

/// Where processes of this network namespace listen on the TCP port.
std::vector<HostPort> listeners_on(std::uint16_t port);

}  // namespace shardwire::net
