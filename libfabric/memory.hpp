#pragma once

#include <utility>
#include <vector>

#include "libfabric/nic.hpp"

namespace shardwire::libfabric {

/// Memory of this process, registered with those of some NICs that take it. Throws if all refuse.
class LocalMemory final : public transport::Registration {
 public:
  LocalMemory(const transport::Memory& memory, transport::Access access,
              const std::vector<Nic*>& nics, const gpu::Dmabuf* dmabuf = nullptr);

  [[nodiscard]] Bytes describe() const override;
  [[nodiscard]] bool is_lent() const override { return lent_; }
  [[nodiscard]] bool is_registered_with(const Nic& nic) const;
  /// Null for a NIC that it is not registered with, which only tcp allows.
  [[nodiscard]] void* descriptor(const Nic& nic) const;

 private:
  std::vector<std::pair<const Nic*, MemoryRegion>> regions_;
  bool lent_ = false;
};

/// Registers the whole allocation. Throws Unsupported, with the remedy, if no NIC can reach it.
std::unique_ptr<LocalMemory> register_on_gpu(const transport::Memory& memory,
                                             transport::Access access,
                                             const std::vector<Nic*>& nics);

}  // namespace shardwire::libfabric
