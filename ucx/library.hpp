#pragma once

#include <dlfcn.h>
#include <ucp/api/ucp.h>

#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace shardwire::ucx {

/// Throws Unsupported if the loaded libucp lacks `name`.
template <class Function>
Function entry_point(void* library, const char* name) {
  if (void* symbol = ::dlsym(library, name)) return reinterpret_cast<Function>(symbol);
  fail(ErrorCode::Unsupported, "libucp lacks {}; install UCX 1.13 or later", name);
}

/// The entry points of libucp.
struct Library {
  void* handle;
  std::string path;
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;

  decltype(&ucs_status_string) status_string =
      entry_point<decltype(status_string)>(handle, "ucs_status_string");
  // NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name of a member.
#define SHARDWIRE_UCP(name) \
  decltype(&ucp_##name) name = entry_point<decltype(name)>(handle, "ucp_" #name)
  // NOLINTEND(bugprone-macro-parentheses)
  SHARDWIRE_UCP(config_read);
  SHARDWIRE_UCP(config_modify);
  SHARDWIRE_UCP(config_release);
  SHARDWIRE_UCP(init_version);
  SHARDWIRE_UCP(context_query);
  SHARDWIRE_UCP(cleanup);
  SHARDWIRE_UCP(mem_map);
  SHARDWIRE_UCP(mem_query);
  SHARDWIRE_UCP(mem_unmap);
  SHARDWIRE_UCP(rkey_pack);
  SHARDWIRE_UCP(rkey_buffer_release);
  SHARDWIRE_UCP(ep_rkey_unpack);
  SHARDWIRE_UCP(rkey_ptr);
  SHARDWIRE_UCP(rkey_destroy);
  SHARDWIRE_UCP(worker_create);
  SHARDWIRE_UCP(worker_query);
  SHARDWIRE_UCP(worker_release_address);
  SHARDWIRE_UCP(worker_get_efd);
  SHARDWIRE_UCP(worker_progress);
  SHARDWIRE_UCP(worker_arm);
  SHARDWIRE_UCP(worker_destroy);
  SHARDWIRE_UCP(ep_create);
  SHARDWIRE_UCP(ep_flush_nbx);
  SHARDWIRE_UCP(ep_close_nbx);
  SHARDWIRE_UCP(get_nbx);
  SHARDWIRE_UCP(put_nbx);
  SHARDWIRE_UCP(ep_print_info);
  SHARDWIRE_UCP(stream_send_nbx);
  SHARDWIRE_UCP(stream_recv_nbx);
  SHARDWIRE_UCP(request_check_status);
  SHARDWIRE_UCP(request_free);
#undef SHARDWIRE_UCP
};

/// Loads the library once, on first use. Throws Unsupported if it is missing or too old.
const Library& ucp();

/// The status in words, with the error that UCX last logged on this thread.
std::string explain(ucs_status_t status);

/// Throws "UCX cannot <action>: <reason>", as a failure of this transport, unless `status` is OK.
void check(ucs_status_t status, std::string_view action);

}  // namespace shardwire::ucx
