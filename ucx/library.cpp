#include "ucx/library.hpp"

#include <dlfcn.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "core/fail.hpp"
#include "core/load_environment.hpp"
#include "core/log.hpp"

namespace shardwire::ucx {
namespace {

/// What libucs reads while it loads, and offers no other way to set.
constexpr std::array kLoadSettings = {
    "UCX_HANDLE_ERRORS=none",  // SIGSEGV and the like
    "UCX_DEBUG_SIGNO=0",       // SIGHUP
    "UCX_MEM_EVENTS=n",        // patches to mmap and to the CUDA allocator
    "UCX_MEMTYPE_CACHE=n",     // would go stale without those
    "UCX_VFS_ENABLE=n",        // a thread that waits for a monitoring daemon
    "UCX_MODULES=^cma",        // would let any process of this user trace this one
};

using LogLine = std::array<char, 1024>;

LogLine& last_logged_error() {
  thread_local LogLine line{};
  return line;
}

/// UCX would print to stdout.
ucs_log_func_rc_t forward_log(const char* /*file*/, unsigned /*line*/, const char* /*function*/,
                              ucs_log_level_t level, const ucs_log_component_config_t* /*config*/,
                              const char* format, va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  LogLine line{};
  static_cast<void>(std::vsnprintf(line.data(), line.size(), format, arguments));
  if (level == UCS_LOG_LEVEL_ERROR) last_logged_error() = line;
  log(LogLevel::Debug, fmt::format("UCX: {}", line.data()));
  return UCS_LOG_FUNC_RC_STOP;
}

void* open_library() {
  const char* chosen = std::getenv("SHARDWIRE_UCX_LIBRARY");
  const char* name = chosen != nullptr && *chosen != '\0' ? chosen : "libucp.so.0";
  // An application that has loaded UCX itself has chosen its own settings.
  if (void* loaded = ::dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  const LoadEnvironment settings(kLoadSettings);
  void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorCode::Unsupported,
         "cannot load libucp ({}); install UCX (on Debian: libucx0), or set "
         "SHARDWIRE_UCX_LIBRARY to its path",
         ::dlerror());
  }
  if (std::getenv("UCX_LOG_LEVEL") == nullptr && std::getenv("UCX_LOG_FILE") == nullptr) {
    entry_point<decltype(&ucs_log_push_handler)>(library, "ucs_log_push_handler")(forward_log);
  }
  return library;
}

Library load() {
  void* library = open_library();
  const auto get_version = entry_point<decltype(&ucp_get_version)>(library, "ucp_get_version");
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  get_version(&major, &minor, &release);
  Dl_info place{};
  const char* path =
      ::dladdr(reinterpret_cast<void*>(get_version), &place) != 0 ? place.dli_fname : "";
  if (std::pair(major, minor) < std::pair(1U, 13U)) {
    fail(ErrorCode::Unsupported, "{} is UCX {}.{}; install 1.13 or later", path, major, minor);
  }
  return {library, path, major, minor, release};
}

}  // namespace

const Library& ucp() {
  // Never destroyed: objects with static lifetime may close their endpoints during exit.
  static const auto* const calls = new Library(load());
  return *calls;
}

std::string explain(ucs_status_t status) {
  const LogLine logged = std::exchange(last_logged_error(), {});
  const std::string text = ucp().status_string(status);
  return logged[0] == '\0' ? text : fmt::format("{} ({})", text, logged.data());
}

void check(ucs_status_t status, std::string_view action) {
  if (status == UCS_OK) return;
  const bool exhausted = status == UCS_ERR_NO_MEMORY || status == UCS_ERR_EXCEEDS_LIMIT;
  fail(exhausted ? ErrorCode::LimitExceeded : ErrorCode::Unsupported, "UCX cannot {}: {}", action,
       explain(status));
}

}  // namespace shardwire::ucx
