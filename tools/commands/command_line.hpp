#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwire::tools {

using Action = std::function<void()>;

/// What the arguments ask for, not yet begun. Throws InvalidArgument for wrong usage.
Action parse_command_line(int argc, const char* const* argv);

std::string parse_transport(std::string_view text);
std::vector<std::string> parse_transports(std::string_view text);

}  // namespace shardwire::tools
