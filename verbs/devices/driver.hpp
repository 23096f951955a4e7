#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <infiniband/verbs.h>

namespace shardwire::verbs {

/// The entry points of libibverbs. Posting and polling are inline functions of its header, which
/// reach the provider through the context. Most calls return a positive errno.
struct Driver {
  decltype(&ibv_get_device_list) get_device_list;
  decltype(&ibv_free_device_list) free_device_list;
  decltype(&ibv_open_device) open_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_query_device) query_device;
  int (*query_port)(ibv_context*, std::uint8_t, ibv_port_attr*);
  decltype(&_ibv_query_gid_ex) query_gid;
  decltype(&ibv_alloc_pd) alloc_pd;
  decltype(&ibv_dealloc_pd) dealloc_pd;
  decltype(&ibv_reg_mr_iova2) reg_mr_iova;
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr;  ///< Null before rdma-core 34.
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_qp) create_qp;
  decltype(&ibv_modify_qp) modify_qp;
  decltype(&ibv_destroy_qp) destroy_qp;
  decltype(&ibv_create_ah) create_ah;
  decltype(&ibv_destroy_ah) destroy_ah;
  decltype(&ibv_get_async_event) get_async_event;
  decltype(&ibv_ack_async_event) ack_async_event;
  decltype(&ibv_wc_status_str) wc_status_str;
  decltype(&ibv_event_type_str) event_type_str;
};

/// Loads the library on first use, for good. Throws Unsupported if it is missing or too old.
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
