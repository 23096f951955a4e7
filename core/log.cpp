#include "core/log.hpp"

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <utility>

#include <fmt/core.h>

#include "core/text.hpp"

namespace shardwire {
namespace {

struct Sink {
  std::mutex mutex;
  std::shared_ptr<LogHandler> handler;
};

Sink& sink() {
  // Never destroyed: threads of objects with static lifetime may log during exit.
  static auto* const instance = new Sink;
  return *instance;
}

bool asked_for_on_stderr(LogLevel level) {
  const char* setting = std::getenv("SHARDWIRE_LOG");
  const std::string wanted = lowercase(setting != nullptr ? setting : "");
  return wanted == "debug" || (wanted == "info" && level >= LogLevel::Info) ||
         (wanted == "warning" && level >= LogLevel::Warning);
}

}  // namespace

void set_log_handler(LogHandler handler) {
  auto replacement = handler ? std::make_shared<LogHandler>(std::move(handler)) : nullptr;
  const std::lock_guard lock(sink().mutex);
  sink().handler.swap(replacement);
}

void log(LogLevel level, std::string_view message) {
  std::unique_lock lock(sink().mutex);
  const auto handler = sink().handler;
  lock.unlock();
  if (handler) {
    (*handler)(level, message);
  } else if (asked_for_on_stderr(level)) {
    static_cast<void>(std::fputs(fmt::format("shardwire: {}\n", message).c_str(), stderr));
  }
}

void OnceLog::log(const std::string& topic, LogLevel level, std::string_view message) {
  {
    const std::lock_guard lock(mutex_);
    if (!topics_.insert(topic).second) return;
  }
  shardwire::log(level, message);
}

}  // namespace shardwire
