#include "libfabric/memory.hpp"

#include <algorithm>
#include <optional>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "gpu/devices.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::libfabric {

LocalMemory::LocalMemory(const transport::Memory& memory, transport::Access access,
                         const std::vector<Nic*>& nics, const gpu::Dmabuf* dmabuf)
    : Registration(memory) {
  std::vector<std::pair<const Nic*, Error>> refusals;
  for (const Nic* nic : nics) {
    try {
      regions_.emplace_back(nic, nic->domain().register_memory(memory, access, dmabuf));
      // An emulated read has its key checked only as it starts.
      lent_ = lent_ || (is_published(access) && nic->domain().emulates_reads());
    } catch (const Error& error) {
      refusals.emplace_back(nic, error);
    }
  }
  for (const auto& [nic, error] : refusals) {
    if (regions_.empty()) throw Error(error);
    static OnceLog once;
    once.log(nic->domain().name(), LogLevel::Warning,
             fmt::format("some memory will use fewer NICs: {}", error.what()));
  }
}

Bytes LocalMemory::describe() const {
  wire::RegionT description;
  for (const auto& [nic, region] : regions_) {
    description.keys.push_back(std::make_unique<wire::KeyT>(nic->key_of(region)));
  }
  return net::encode(description);
}

bool LocalMemory::is_registered_with(const Nic& nic) const {
  return std::ranges::any_of(regions_, [&](const auto& entry) { return entry.first == &nic; });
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
  std::vector<Nic*> able = nics;
  std::erase_if(able, [](const Nic* nic) { return !nic->domain().why_no_gpu().empty(); });
  if (able.empty()) fail(ErrorCode::Unsupported, "{}", nics.front()->domain().why_no_gpu());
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
  return std::make_unique<LocalMemory>(whole, access, able, dmabuf ? &*dmabuf : nullptr);
}

}  // namespace shardwire::libfabric
