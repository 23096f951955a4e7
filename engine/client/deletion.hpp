#pragma once

#include <string>

#include "engine/client/client_core.hpp"

namespace shardwire::engine {

/// Has every owner of a key that was put drop it. Returns whether there was any.
bool delete_key(ClientCore& client, const std::string& key, const Deadline& deadline);

}  // namespace shardwire::engine
