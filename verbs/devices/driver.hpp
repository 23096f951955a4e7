#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include <infiniband/verbs.h>

#include "core/fail.hpp"

namespace shardwire::verbs {

/// Throws Unsupported if the loaded libibverbs lacks `name`.
template <class Function>
Function entry_point(void* library, const char* name) {
  if (void* symbol = ::dlsym(library, name)) return reinterpret_cast<Function>(symbol);
  fail(ErrorCode::Unsupported, "libibverbs lacks {}; install rdma-core 32 or later", name);
}

/// The entry points of libibverbs. Posting and polling are inline functions of its header, which
/// reach the provider through the context. Most calls return a positive errno.
struct Driver {
  void* library;
  // NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name of a member.
#define SHARDWIRE_VERBS(name) \
  decltype(&ibv_##name) name = entry_point<decltype(name)>(library, "ibv_" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  SHARDWIRE_VERBS(get_device_list);
  SHARDWIRE_VERBS(free_device_list);
  SHARDWIRE_VERBS(open_device);
  SHARDWIRE_VERBS(close_device);
  SHARDWIRE_VERBS(query_device);
  int (*query_port)(ibv_context*, std::uint8_t,
                    ibv_port_attr*) = entry_point<decltype(query_port)>(library, "ibv_query_port");
  decltype(&_ibv_query_gid_ex) query_gid =
      entry_point<decltype(query_gid)>(library, "_ibv_query_gid_ex");
  SHARDWIRE_VERBS(alloc_pd);
  SHARDWIRE_VERBS(dealloc_pd);
  decltype(&ibv_reg_mr_iova2) reg_mr_iova =
      entry_point<decltype(reg_mr_iova)>(library, "ibv_reg_mr_iova2");
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr = nullptr;  ///< Null before rdma-core 34.
  SHARDWIRE_VERBS(dereg_mr);
  SHARDWIRE_VERBS(create_comp_channel);
  SHARDWIRE_VERBS(destroy_comp_channel);
  SHARDWIRE_VERBS(create_cq);
  SHARDWIRE_VERBS(destroy_cq);
  SHARDWIRE_VERBS(get_cq_event);
  SHARDWIRE_VERBS(ack_cq_events);
  SHARDWIRE_VERBS(create_qp);
  SHARDWIRE_VERBS(modify_qp);
  SHARDWIRE_VERBS(destroy_qp);
  SHARDWIRE_VERBS(create_ah);
  SHARDWIRE_VERBS(destroy_ah);
  SHARDWIRE_VERBS(get_async_event);
  SHARDWIRE_VERBS(ack_async_event);
  SHARDWIRE_VERBS(wc_status_str);
  SHARDWIRE_VERBS(event_type_str);
#undef SHARDWIRE_VERBS
};

/// Loads the library once, on first use. Throws Unsupported if it is missing or too old.
const Driver& driver();

struct Release {
  void operator()(ibv_device** list) const { driver().free_device_list(list); }
  void operator()(ibv_context* context) const { driver().close_device(context); }
  void operator()(ibv_pd* domain) const { driver().dealloc_pd(domain); }
  void operator()(ibv_mr* region) const { driver().dereg_mr(region); }
  void operator()(ibv_comp_channel* channel) const { driver().destroy_comp_channel(channel); }
  void operator()(ibv_cq* queue) const { driver().destroy_cq(queue); }
  void operator()(ibv_qp* pair) const { driver().destroy_qp(pair); }
  void operator()(ibv_ah* address) const { driver().destroy_ah(address); }
};

template <class Object>
using Handle = std::unique_ptr<Object, Release>;

}  // namespace shardwire::verbs
