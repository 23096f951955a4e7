#include "tools/commands/run.hpp"

#include <cstdlib>

#include "core/concurrency/deadline.hpp"
#include "core/fail.hpp"
#include "shardwire/log.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/signals.hpp"
#include "tools/commands/command_line.hpp"

namespace shardwire::tools {
namespace {

constexpr int kFailure = 1;
constexpr int kWrongUsage = 2;

void show_warnings() {
  const char* setting = std::getenv("SHARDWIRE_LOG");
  if (setting != nullptr && *setting != '\0') return;
  set_log_handler([](LogLevel level, std::string_view message) {
    if (level == LogLevel::Warning) complain(fmt::format("warning: {}", message));
  });
}

}  // namespace

int run(int argc, const char* const* argv) {
  Action action;
  try {
    action = parse_command_line(argc, argv);
  } catch (...) {
    complain(fmt::format("{} (see --help)", current_error().what()));
    return kWrongUsage;
  }

  try {
    show_warnings();
    catch_stop_signals();
    const InterruptScope interruptible(stop_requested);
    action();
    return 0;
  } catch (...) {
    complain(stop_requested() ? "interrupted" : current_error().what());
    return kFailure;
  }
}

}  // namespace shardwire::tools
