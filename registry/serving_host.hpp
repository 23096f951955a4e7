#pragma once

#include <string>

#include "registry/directory.hpp"

namespace shardwire::registry {

/// The address of this host at which the directory's other users can reach it.
std::string serving_host(Directory& directory);

}  // namespace shardwire::registry
