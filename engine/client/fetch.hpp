#pragma once

#include <vector>

#include "engine/client/client_core.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {

/// One read of any mix of keys that were put and keys of shares.
Fetched fetch(ClientCore& client, const std::vector<Request>& requests, const ReadOptions& options,
              const Deadline& deadline, const gpu::Events& launched = {});

}  // namespace shardwire::engine
