#pragma once

#include <memory>
#include <string>

#include "ucx/context.hpp"

namespace shardwire::ucx {

/// Connects to the worker with `owner_address`, or throws Unsupported. `peer` names it in errors.
std::shared_ptr<transport::Channel> open_channel(const std::shared_ptr<Context>& context,
                                                 const Bytes& owner_address, std::string peer,
                                                 const Deadline& deadline);

}  // namespace shardwire::ucx
