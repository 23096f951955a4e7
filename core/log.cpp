#include "core/log.hpp"

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include <fmt/core.h>

#include "core/printable.hpp"
#include "core/text.hpp"

namespace shardwire {
namespace {

struct Sink {
  std::mutex mutex;  ///< Held while the handler runs.
  std::shared_ptr<LogHandler> handler;
};

thread_local bool handling = false;

Sink& sink() {
  // Never destroyed: threads of objects with static lifetime may log during exit.
  static auto* const instance = new Sink;
  // A forked child may have copied the mutex from a thread that it does not have.
  [[maybe_unused]] static const int fork_handler =
      ::pthread_atfork(nullptr, nullptr, [] { std::construct_at(&instance->mutex); });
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
  std::unique_lock lock(sink().mutex, std::defer_lock);
  if (!handling) lock.lock();
  sink().handler.swap(replacement);
}

bool in_log_handler() {
  return handling;
}

void log(LogLevel level, std::string_view message) {
  if (handling) return;  // The handler takes one message at a time.
  const std::lock_guard lock(sink().mutex);
  if (sink().handler) {
    handling = true;
    const std::unique_ptr<bool, void (*)(bool*)> until_handled(&handling,
                                                               [](bool* flag) { *flag = false; });
    const auto handler = sink().handler;  // It may replace itself.
    try {
      (*handler)(level, message);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // Destructors log too, and there is nowhere else to tell of this.
    }
  } else if (asked_for_on_stderr(level)) {
    const std::string line = fmt::format("shardwire: {}\n", printable(message));
    static_cast<void>(std::fputs(line.c_str(), stderr));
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
