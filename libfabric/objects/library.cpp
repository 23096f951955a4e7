#include "libfabric/objects/library.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <vector>

#include "core/fail.hpp"
#include "core/load_environment.hpp"
#include "libfabric/objects/later_api.hpp"

namespace shardwire::libfabric {
namespace {

/// 1.15 installs signal handlers as it starts.
constexpr std::uint32_t kOldestVersion = FI_VERSION(1, 17);

std::vector<const char*> load_settings() {
  std::vector<const char*> settings = {
      "FI_MR_CACHE_MAX_COUNT=0",       // A cached key outlives its region, and allows writes.
      "FI_MR_CACHE_MONITOR=disabled",  // patches to munmap, or a userfaultfd
      "IPATH_NO_BACKTRACE=1",          // SIGINT, SIGTERM and others, in Debian's build
  };
  // Before Linux 5.13, the efa provider aborts at a fork without this, and at once with both.
  if (std::getenv("FI_EFA_USE_HUGE_PAGE") == nullptr) settings.push_back("FI_EFA_FORK_SAFE=1");
  return settings;
}

void* open_library() {
  const char* chosen = std::getenv("SHARDWIRE_LIBFABRIC_LIBRARY");
  const bool has_choice = chosen != nullptr && *chosen != '\0';
  const char* name = has_choice ? chosen : "libfabric.so.1";
  if (void* handle = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) return handle;
  fail(ErrorCode::Unsupported,
       "cannot load libfabric ({}); install it (on AWS: with the EFA installer; on Debian: "
       "libfabric1), or set SHARDWIRE_LIBFABRIC_LIBRARY to its path",
       ::dlerror());
}

template <class Function>
void find_entry_point(void* handle, const char* name, Function& function) {
  function = reinterpret_cast<Function>(::dlsym(handle, name));
  if (function == nullptr) fail(ErrorCode::Unsupported, "this libfabric lacks {}", name);
}

Library load() {
  const LoadEnvironment settings(load_settings());
  void* handle = open_library();
  Library loaded;
  decltype(&fi_version) version = nullptr;
  find_entry_point(handle, "fi_version", version);
  find_entry_point(handle, "fi_getinfo", loaded.getinfo);
  find_entry_point(handle, "fi_dupinfo", loaded.dupinfo);
  find_entry_point(handle, "fi_freeinfo", loaded.freeinfo);
  find_entry_point(handle, "fi_fabric", loaded.fabric);
  find_entry_point(handle, "fi_strerror", loaded.strerror);
  Dl_info place{};
  if (::dladdr(reinterpret_cast<void*>(version), &place) != 0) loaded.path = place.dli_fname;
  loaded.version = version();
  loaded.api_version = std::min(loaded.version, kDmabufVersion);
  if (loaded.version < kOldestVersion) {
    fail(ErrorCode::Unsupported, "{} is libfabric {}.{}; install 1.17 or later", loaded.path,
         FI_MAJOR(loaded.version), FI_MINOR(loaded.version));
  }
  // It reads its settings in the first query. This one only lists the providers.
  fi_info* providers = nullptr;
  if (loaded.getinfo(loaded.api_version, nullptr, nullptr, FI_PROV_ATTR_ONLY, nullptr,
                     &providers) == 0) {
    loaded.freeinfo(providers);
  }
  return loaded;
}

}  // namespace

const Library& library() {
  // Never destroyed: objects with static lifetime may close their endpoints during exit.
  static const auto* const calls = new Library(load());
  return *calls;
}

Info copy_info(const fi_info* info) {
  Info copy(library().dupinfo(info));
  if (!copy) throw std::bad_alloc();
  return copy;
}

std::string explain(std::int64_t status) {
  return library().strerror(static_cast<int>(-status));
}

void check(std::int64_t status, std::string_view action) {
  if (status >= 0) return;
  const bool exhausted = status == -FI_ENOMEM || status == -FI_EMFILE || status == -FI_ENOSPC;
  fail(exhausted ? ErrorCode::LimitExceeded : ErrorCode::Unsupported, "libfabric cannot {}: {}",
       action, explain(status));
}

}  // namespace shardwire::libfabric
