#pragma once

#include "shardwire/registry.hpp"

namespace shardwire::python {

/// Closes `registry` when the process exits: at once if its status is a failure, and otherwise
/// once nobody is connected, or after `limit`. Python's own exit handlers are not told the status.
void close_at_process_exit(Registry registry, Seconds limit);

}  // namespace shardwire::python
