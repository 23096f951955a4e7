#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "shardwire/export.h"

namespace shardwire {

enum class LogLevel : std::uint8_t { Debug, Info, Warning };

/// Called from any thread. It must not call back into shardwire.
using LogHandler = std::function<void(LogLevel, std::string_view)>;

/// With no handler nothing is printed, unless SHARDWIRE_LOG is "debug", "info" or "warning".
SHARDWIRE_API void set_log_handler(LogHandler handler);

}  // namespace shardwire
