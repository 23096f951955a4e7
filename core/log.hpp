#pragma once

#include <mutex>
#include <set>
#include <string>
#include <string_view>

#include "shardwire/log.hpp"

namespace shardwire {

void log(LogLevel level, std::string_view message);
/// Whether this thread is running the user's handler.
bool in_log_handler();

/// Logs each topic once, so that a fallback on every read does not flood the log.
class OnceLog {
 public:
  void log(const std::string& topic, LogLevel level, std::string_view message);

 private:
  std::mutex mutex_;
  std::set<std::string> topics_;
};

}  // namespace shardwire
