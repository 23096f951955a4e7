#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "shardwire/export.h"

namespace shardwire {

/// There is no level for errors, since calls throw those.
enum class LogLevel : std::uint8_t { Debug = 0, Info = 1, Warning = 2 };

/// Called from any thread, for one message at a time. It may replace itself, and close, cancel or
/// destroy any object, which then ends in the background. It must make no other call to shardwire,
/// nor wait for a thread that does. A std::exception that it throws is ignored.
using LogHandler = std::function<void(LogLevel, std::string_view)>;

/// Once this returns, the handler before it is not running and is not called again.
/// With no handler nothing is printed, unless SHARDWIRE_LOG is "debug", "info" or "warning".
SHARDWIRE_API void set_log_handler(LogHandler handler);

}  // namespace shardwire
