#pragma once

#include <memory>

#include "libfabric/nics.hpp"

namespace shardwire::libfabric {

/// Throws Unsupported if no rail reaches the owner.
std::shared_ptr<transport::Channel> open_channel(Nics& nics, const transport::Remote& remote,
                                                 const transport::Handshake& handshake,
                                                 const Deadline& deadline);

}  // namespace shardwire::libfabric
