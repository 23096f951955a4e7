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

template <class Function>
void bind(void* library, const char* name, Function& function) {
  function = find<Function>(library, name);
  if (function == nullptr) {
    fail(ErrorCode::Unsupported, "libibverbs lacks {}; install rdma-core 32 or later", name);
  }
}

// Before Linux 5.12, a fork leaves the NIC with pages that the parent no longer maps.
void make_fork_safe(void* library) {
  const auto status = find<ibv_fork_status (*)()>(library, "ibv_is_fork_initialized");
  if (status != nullptr && status() != IBV_FORK_DISABLED) return;
  int (*fork_init)() = nullptr;
  bind(library, "ibv_fork_init", fork_init);
  if (const int number = fork_init(); number != 0) {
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
  Driver calls{};
  bind(library, "ibv_get_device_list", calls.get_device_list);
  bind(library, "ibv_free_device_list", calls.free_device_list);
  bind(library, "ibv_open_device", calls.open_device);
  bind(library, "ibv_close_device", calls.close_device);
  bind(library, "ibv_query_device", calls.query_device);
  bind(library, "ibv_query_port", calls.query_port);
  bind(library, "_ibv_query_gid_ex", calls.query_gid);
  bind(library, "ibv_alloc_pd", calls.alloc_pd);
  bind(library, "ibv_dealloc_pd", calls.dealloc_pd);
  bind(library, "ibv_reg_mr_iova2", calls.reg_mr_iova);
  calls.reg_dmabuf_mr = find<decltype(calls.reg_dmabuf_mr)>(library, "ibv_reg_dmabuf_mr");
  bind(library, "ibv_dereg_mr", calls.dereg_mr);
  bind(library, "ibv_create_comp_channel", calls.create_comp_channel);
  bind(library, "ibv_destroy_comp_channel", calls.destroy_comp_channel);
  bind(library, "ibv_create_cq", calls.create_cq);
  bind(library, "ibv_destroy_cq", calls.destroy_cq);
  bind(library, "ibv_get_cq_event", calls.get_cq_event);
  bind(library, "ibv_ack_cq_events", calls.ack_cq_events);
  bind(library, "ibv_create_qp", calls.create_qp);
  bind(library, "ibv_modify_qp", calls.modify_qp);
  bind(library, "ibv_destroy_qp", calls.destroy_qp);
  bind(library, "ibv_create_ah", calls.create_ah);
  bind(library, "ibv_destroy_ah", calls.destroy_ah);
  bind(library, "ibv_get_async_event", calls.get_async_event);
  bind(library, "ibv_ack_async_event", calls.ack_async_event);
  bind(library, "ibv_wc_status_str", calls.wc_status_str);
  bind(library, "ibv_event_type_str", calls.event_type_str);
  make_fork_safe(library);
  return calls;
}

}  // namespace

const Driver& driver() {
  static const Driver calls = load();
  return calls;
}

}  // namespace shardwire::verbs
