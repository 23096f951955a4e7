#pragma once

#include "transport/transport.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::verbs {

/// The owner's half of the handshake: a connected queue pair for each that is offered. From then on
/// the devices serve the reader by themselves. `probe` is this transport's ProbeTarget.
transport::Accepted accept_reader(const Hardware& hardware, const RegionKeys& probe,
                                  const Offer& offer);

}  // namespace shardwire::verbs
