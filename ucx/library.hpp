#pragma once

#include <ucp/api/ucp.h>

#include <string>
#include <string_view>

namespace shardwire::ucx {

/// The entry points of libucp.
struct Library {
  std::string path;
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;

  decltype(&ucs_status_string) status_string;
  decltype(&ucp_config_read) config_read;
  decltype(&ucp_config_modify) config_modify;
  decltype(&ucp_config_release) config_release;
  decltype(&ucp_init_version) init_version;
  decltype(&ucp_context_query) context_query;
  decltype(&ucp_cleanup) cleanup;
  decltype(&ucp_mem_map) mem_map;
  decltype(&ucp_mem_query) mem_query;
  decltype(&ucp_mem_unmap) mem_unmap;
  decltype(&ucp_rkey_pack) rkey_pack;
  decltype(&ucp_rkey_buffer_release) rkey_buffer_release;
  decltype(&ucp_ep_rkey_unpack) ep_rkey_unpack;
  decltype(&ucp_rkey_ptr) rkey_ptr;
  decltype(&ucp_rkey_destroy) rkey_destroy;
  decltype(&ucp_worker_create) worker_create;
  decltype(&ucp_worker_query) worker_query;
  decltype(&ucp_worker_release_address) worker_release_address;
  decltype(&ucp_worker_get_efd) worker_get_efd;
  decltype(&ucp_worker_progress) worker_progress;
  decltype(&ucp_worker_arm) worker_arm;
  decltype(&ucp_worker_destroy) worker_destroy;
  decltype(&ucp_ep_create) ep_create;
  decltype(&ucp_ep_flush_nbx) ep_flush_nbx;
  decltype(&ucp_ep_close_nbx) ep_close_nbx;
  decltype(&ucp_get_nbx) get_nbx;
  decltype(&ucp_put_nbx) put_nbx;
  decltype(&ucp_ep_print_info) ep_print_info;
  decltype(&ucp_stream_send_nbx) stream_send_nbx;
  decltype(&ucp_stream_recv_nbx) stream_recv_nbx;
  decltype(&ucp_request_check_status) request_check_status;
  decltype(&ucp_request_free) request_free;
};

/// Loads the library on first use, for good. Throws Unsupported if it is missing or too old.
const Library& ucp();

/// The status in words, with the error that UCX last logged on this thread.
std::string explain(ucs_status_t status);

/// Throws "UCX cannot <action>: <reason>", as a failure of this transport, unless `status` is OK.
void check(ucs_status_t status, std::string_view action);

}  // namespace shardwire::ucx
