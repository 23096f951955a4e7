#pragma once

namespace shardwire::tools {

/// The whole `shardwire` command. Returns 0, 1 for a failure or 2 for wrong usage.
int run(int argc, const char* const* argv);

}  // namespace shardwire::tools
