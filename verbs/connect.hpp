#pragma once

#include <memory>
#include <string>

#include "transport/transport.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/queues/poller.hpp"

namespace shardwire::verbs {

/// The reader's half of the handshake. It learns the owner's ports and tries the likeliest partner
/// for each of its own; if none of those works, it tries every pair.
std::shared_ptr<transport::Channel> connect_to_owner(const Hardware& hardware, Poller& poller,
                                                     const std::string& peer,
                                                     const transport::Handshake& handshake,
                                                     const Deadline& deadline);

}  // namespace shardwire::verbs
