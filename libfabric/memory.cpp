#include "libfabric/memory.hpp"

#include <algorithm>
#include <optional>

#include "core/fail.hpp"
#include "gpu/devices.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::libfabric {

LocalMemory::LocalMemory(const transport::Memory& memory, transport::Access access,
                         const std::vector<Nic*>& nics, const gpu::Dmabuf* dmabuf)
    : Registration(memory) {
  for (const Nic* nic : nics) {
    regions_.emplace_back(nic, nic->domain().register_memory(memory, access, dmabuf));
    // An emulated read has its key checked only as it starts.
    lent_ = lent_ || (is_published(access) && nic->domain().emulates_reads());
  }
}

Bytes LocalMemory::describe() const {
  wire::RegionT description;
  for (const auto& [nic, region] : regions_) {
    description.keys.push_back(std::make_unique<wire::KeyT>(nic->key_of(region)));
  }
  return net::encode(description);
}

void* LocalMemory::descriptor(const Nic& nic) const {
  for (const auto& [owner, region] : regions_) {
    if (owner == &nic) return fi_mr_desc(region.handle.get());
  }
  return nullptr;
}

std::unique_ptr<LocalMemory> register_on_gpu(const transport::Memory& memory,
                                             transport::Access access,
                                             const std::vector<Nic*>& nics) {
  for (const Nic* nic : nics) {
    const std::string& reason = nic->domain().why_no_gpu();
    if (!reason.empty()) fail(ErrorCode::Unsupported, "{}", reason);
  }
  const gpu::Allocation allocation = gpu::find_allocation(memory.data, memory.size);
  if (!allocation.reaches_nic || allocation.kind == gpu::Allocation::Kind::Managed) {
    fail(ErrorCode::Unsupported, "a NIC cannot reach this allocation; make it with cudaMalloc");
  }
  gpu::prepare_for_nic(allocation);
  // Each registration holds the buffer, so the file can be closed. Without one, the provider tries
  // the kernel's peer memory interface.
  std::optional<gpu::Dmabuf> dmabuf;
  if (gpu::facts_of(memory.device).exports_dmabuf) {
    attempt([&] { dmabuf = gpu::export_dmabuf(allocation); });
  }
  const transport::Memory whole{
      .data = allocation.data, .size = allocation.size, .device = allocation.device};
  return std::make_unique<LocalMemory>(whole, access, nics, dmabuf ? &*dmabuf : nullptr);
}

}  // namespace shardwire::libfabric
