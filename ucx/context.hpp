#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "transport/transport.hpp"
#include "ucx/library.hpp"

namespace shardwire::ucx {

/// UCX with one network interface and some RDMA ports. Any thread may use it.
class Context : Immovable {
 public:
  Context(const std::string& interface, std::vector<std::string> rdma_ports);
  ~Context() { ucp().cleanup(handle_); }

  [[nodiscard]] ucp_context_h get() const { return handle_; }
  /// As in "UCX_TLS=tcp UCX_NET_DEVICES=lo".
  [[nodiscard]] const std::string& settings() const { return settings_; }
  /// Why it cannot reach CUDA memory and what to do, or empty if it can.
  [[nodiscard]] std::string why_no_gpu() const;

 private:
  ucp_context_h handle_ = nullptr;
  std::string settings_;
};

/// Memory that one context has registered. If `memory` has no address, UCX allocates it too.
class Mapped : Immovable {
 public:
  Mapped(std::shared_ptr<Context> context, const transport::Memory& memory);
  ~Mapped() { ucp().mem_unmap(context_->get(), handle_); }

  [[nodiscard]] ucp_mem_h get() const { return handle_; }
  [[nodiscard]] std::byte* data() const;
  [[nodiscard]] Bytes packed_key() const;

 private:
  std::shared_ptr<Context> context_;
  ucp_mem_h handle_ = nullptr;
};

ucs_memory_type_t memory_type(Device device);

/// A reader has a context for each interface by which it reaches owners, so a region may need
/// several handles.
class LocalMemory final : public transport::Registration {
 public:
  /// `description` is empty unless the memory is published.
  LocalMemory(const transport::Memory& memory, const Context* context,
              std::shared_ptr<Mapped> mapped, Bytes description);

  [[nodiscard]] Bytes describe() const override { return description_; }
  [[nodiscard]] bool is_lent() const override { return !description_.empty(); }
  /// Registers the memory with `context` on first use.
  [[nodiscard]] ucp_mem_h handle(const std::shared_ptr<Context>& context) const;

 private:
  Bytes description_;
  mutable std::mutex mutex_;
  mutable std::map<const Context*, std::shared_ptr<Mapped>> mapped_;
};

}  // namespace shardwire::ucx
