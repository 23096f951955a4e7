#pragma once

#include <rdma/fi_domain.h>

#include <cstdint>
#include <string>

#include "gpu/memory.hpp"
#include "libfabric/objects/provider.hpp"
#include "transport/transport.hpp"

namespace shardwire::libfabric {

/// Memory that one domain has registered.
struct MemoryRegion {
  Owned<fid_mr> handle;
  std::uint64_t address = 0;  ///< What a peer's read calls the first byte.
};

/// One NIC as a provider has opened it. Any thread may use it.
class Domain : Immovable {
 public:
  Domain(Provider provider, Info info);

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Equal at two ends that can talk, as in "efa-direct" or "tcp;ofi_rxm".
  [[nodiscard]] const std::string& protocol() const { return protocol_; }
  /// Whether the owner's CPU sends what is read, whatever the other end is.
  [[nodiscard]] bool emulates_reads() const { return emulates_reads_; }
  /// Whether it is EFA's first generation, between which and later ones reads are emulated.
  [[nodiscard]] bool is_first_efa() const { return is_first_efa_; }
  /// Whether an owner must poll, if only to greet a reader.
  [[nodiscard]] bool needs_progress() const { return protocol_ != "efa-direct"; }
  /// Why it cannot reach GPU memory and what to do, or empty if it can.
  [[nodiscard]] const std::string& why_no_gpu() const { return why_no_gpu_; }

  [[nodiscard]] const fi_info& info() const { return *info_; }
  [[nodiscard]] fid_fabric* fabric() const { return fabric_.get(); }
  [[nodiscard]] fid_domain* get() const { return domain_.get(); }
  /// Not yet bound or enabled.
  [[nodiscard]] Owned<fid_ep> make_endpoint() const;

  /// Peers can never write it. GPU memory is registered by `dmabuf`, if that is given and works.
  [[nodiscard]] MemoryRegion register_memory(const transport::Memory& memory,
                                             transport::Access access,
                                             const gpu::Dmabuf* dmabuf = nullptr) const;

 private:
  void ask_efa();
  void refuse_cache() const;

  Provider provider_;
  Info info_;
  std::string name_;
  std::string protocol_;
  Owned<fid_fabric> fabric_;
  Owned<fid_domain> domain_;
  bool emulates_reads_;
  bool is_first_efa_ = false;
  std::string why_no_gpu_ = "only libfabric's efa provider is given GPU memory";
};

}  // namespace shardwire::libfabric
