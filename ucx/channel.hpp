#pragma once

#include <memory>
#include <string>

#include "ucx/context.hpp"

namespace shardwire::ucx {

/// Trades worker addresses with the owner and connects, or throws Unsupported. `peer` names it in
/// errors.
std::shared_ptr<transport::Channel> open_channel(const std::shared_ptr<Context>& context,
                                                 const transport::Handshake& handshake,
                                                 std::string peer, const Deadline& deadline);

}  // namespace shardwire::ucx
