#include "verbs/devices/driver.hpp"

#include <dlfcn.h>

#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire::verbs {
namespace {

template <class Function>
Function find(void* library, const char* name) {
  return reinterpret_cast<Function>(::dlsym(library, name));
}

// Before Linux 5.12, a fork leaves the NIC with pages that the parent no longer maps.
void make_fork_safe(void* library) {
  const auto status = find<ibv_fork_status (*)()>(library, "ibv_is_fork_initialized");
  if (status != nullptr && status() != IBV_FORK_DISABLED) return;
  if (const int number = entry_point<int (*)()>(library, "ibv_fork_init")(); number != 0) {
    log(LogLevel::Warning,
        fmt::format("cannot protect RDMA memory from fork ({}); if this process forks, start it "
                    "with RDMAV_FORK_SAFE=1",
                    errno_text(number)));
  }
}

Driver load() {
  void* library = ::dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    fail(ErrorCode::Unsupported,
         "cannot load libibverbs ({}); install rdma-core (on Debian: libibverbs1 and "
         "ibverbs-providers)",
         ::dlerror());
  }
  Driver calls{.library = library};
  calls.reg_dmabuf_mr = find<decltype(calls.reg_dmabuf_mr)>(library, "ibv_reg_dmabuf_mr");
  make_fork_safe(library);
  return calls;
}

}  // namespace

const Driver& driver() {
  static const Driver calls = load();
  return calls;
}

}  // namespace shardwire::verbs
