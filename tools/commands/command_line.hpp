#pragma once

#include <functional>

namespace shardwire::tools {

using Action = std::function<void()>;

/// What the arguments ask for, not yet begun. Throws InvalidArgument for wrong usage.
Action parse_command_line(int argc, const char* const* argv);

}  // namespace shardwire::tools
