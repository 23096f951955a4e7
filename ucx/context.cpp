#include "ucx/context.hpp"

#include <cstdlib>
#include <utility>

#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "ucx/settings.hpp"

namespace shardwire::ucx {

Context::Context(const std::string& interface, std::vector<std::string> rdma_ports) {
  const char* user_tls = std::getenv("UCX_TLS");
  const std::string tls = revocable_transports(user_tls != nullptr ? user_tls : "");
  rdma_ports.push_back(interface);
  const std::string devices = join(rdma_ports, ",");
  settings_ = fmt::format("UCX_TLS={} UCX_NET_DEVICES={}", tls, devices);

  ucp_config_t* config = nullptr;
  check(ucp().config_read(nullptr, nullptr, &config), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> owned(config, ucp().config_release);
  const auto set = [&](const char* name, const char* value) {
    check(ucp().config_modify(config, name, value), fmt::format("set {} to {}", name, value));
  };
  set("TLS", tls.c_str());
  set("NET_DEVICES", devices.c_str());
  // A cached registration would keep its key alive after the memory is freed.
  set("RCACHE_ENABLE", "n");
  // These all give zeroed pages, and peers on this host can map the first two.
  set("ALLOC_PRIO", "md:sysv,md:posix,mmap");
  // Otherwise shared memory is passed over, since every endpoint asks to hear of failures.
  set("MM_ERROR_HANDLING", "y");
  // Older releases know these only without their prefix, and later ones only with it.
  const bool prefixed = ucp().config_modify(config, "CONN_NB", "y") != UCS_OK;
  const auto set_tcp = [&](const std::string& name, const char* value) {
    set((prefixed ? "TCP_" + name : name).c_str(), value);
  };
  // A blocking connect would outlast deadlines.
  set_tcp("CONN_NB", "y");
  // UCX can abort when a connection is reset during a send without a copy. This turns those off.
  set_tcp("MAX_IOV", "0");
  if (std::getenv("UCX_TCP_TX_SEG_SIZE") == nullptr &&
      std::getenv("UCX_TCP_RX_SEG_SIZE") == nullptr) {
    set_tcp("TX_SEG_SIZE", "64K");
  }

  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  parameters.features = UCP_FEATURE_RMA | UCP_FEATURE_STREAM | UCP_FEATURE_WAKEUP;
  parameters.mt_workers_shared = 1;
  // UCX's own thread takes its signal mask from the one that starts it.
  std::string failure;
  start_thread("shardwire-ucx", [&] {
    const ucs_status_t status =
        ucp().init_version(UCP_API_MAJOR, UCP_API_MINOR, &parameters, config, &handle_);
    if (status != UCS_OK) failure = explain(status);
  }).join();
  if (!failure.empty()) {
    fail(ErrorCode::Unsupported, "UCX cannot start with {}: {}; `ucx_info -d` lists what it has",
         settings_, failure);
  }
}

std::string Context::why_no_gpu() const {
  // Earlier releases take any pointer for the host's, or need a current CUDA context.
  if (std::pair(ucp().major, ucp().minor) < std::pair(1U, 19U)) {
    return fmt::format(
        "UCX {}.{} is too old for GPU memory; install 1.19 or later, built with CUDA", ucp().major,
        ucp().minor);
  }
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  check(ucp().context_query(handle_, &attributes), "list its memory types");
  if ((attributes.memory_types & (1U << UCS_MEMORY_TYPE_CUDA)) != 0) return {};
  return "this UCX has no CUDA support; install one that is built with it, and if UCX_TLS is set, "
         "add cuda_copy to it";
}

ucs_memory_type_t memory_type(Device device) {
  return device.is_gpu() ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

Mapped::Mapped(std::shared_ptr<Context> context, const transport::Memory& memory)
    : context_(std::move(context)) {
  const bool allocates = memory.data == nullptr;
  ucp_mem_map_params_t parameters{};
  parameters.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                          UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  parameters.address = memory.data;
  parameters.length = memory.size;
  parameters.flags = allocates ? UCP_MEM_MAP_ALLOCATE : 0;
  parameters.memory_type = memory_type(memory.device);
  check(ucp().mem_map(context_->get(), &parameters, &handle_),
        fmt::format("{} {}", allocates ? "allocate" : "register", format_bytes(memory.size)));
}

std::byte* Mapped::data() const {
  ucp_mem_attr_t attributes{};
  attributes.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS;
  check(ucp().mem_query(handle_, &attributes), "find its memory");
  return static_cast<std::byte*>(attributes.address);
}

Bytes Mapped::packed_key() const {
  void* buffer = nullptr;
  std::size_t size = 0;
  check(ucp().rkey_pack(context_->get(), handle_, &buffer, &size), "pack a key");
  const std::unique_ptr<void, void (*)(void*)> owned(buffer, ucp().rkey_buffer_release);
  const auto* bytes = static_cast<const std::uint8_t*>(buffer);
  return {bytes, bytes + size};
}

LocalMemory::LocalMemory(const transport::Memory& memory, const Context* context,
                         std::shared_ptr<Mapped> mapped, Bytes description)
    : Registration(memory),
      description_(std::move(description)),
      mapped_{{context, std::move(mapped)}} {}

ucp_mem_h LocalMemory::handle(const std::shared_ptr<Context>& context) const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<Mapped>& mapped = mapped_[context.get()];
  if (!mapped) mapped = std::make_shared<Mapped>(context, memory());
  return mapped->get();
}

}  // namespace shardwire::ucx
