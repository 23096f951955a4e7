#include "gpu/memory.hpp"

#include <unistd.h>

#include <array>

#include "core/checked.hpp"
#include "core/text.hpp"
#include "gpu/driver.hpp"
#include "gpu/streams.hpp"

namespace shardwire {
namespace gpu {
namespace {

struct PointerFacts {
  unsigned memory_type = 0;
  int ordinal = -1;
  unsigned long long buffer_id = 0;
  // The driver writes one byte or four for these.
  unsigned managed = 0;
  unsigned legacy_ipc = 0;

  [[nodiscard]] Device device() const {
    return memory_type == CU_MEMORYTYPE_DEVICE || managed != 0 ? Device::cuda(ordinal) : Device{};
  }
};

/// All defaults for an address that the driver does not know, or if it has not been started.
PointerFacts inspect_pointer(const Driver& calls, const void* data) {
  PointerFacts facts;
  std::array asked = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                      CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                      CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  std::array<void*, asked.size()> answers = {&facts.memory_type, &facts.ordinal, &facts.buffer_id,
                                             &facts.managed, &facts.legacy_ipc};
  calls.pointer_attributes(asked.size(), asked.data(), answers.data(), address_of(data));
  return facts;
}

/// cuda.h does not list this attribute for the call. If a driver refuses it, registering will tell.
bool may_reach_nic(const void* data) {
  auto asked = CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
  unsigned capable = 1;
  void* answer = &capable;
  return driver().pointer_attributes(1, &asked, &answer, address_of(data)) != CUDA_SUCCESS ||
         capable != 0;
}

/// Nor this one. If a driver refuses it, the buffer id is all there is.
std::uint64_t block_id_of(Allocation::Kind kind, const void* data) {
  if (kind != Allocation::Kind::Chunks) return 0;
  auto asked = CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID;
  unsigned long long id = 0;
  void* answer = &id;
  return driver().pointer_attributes(1, &asked, &answer, address_of(data)) == CUDA_SUCCESS ? id : 0;
}

Allocation::Kind kind_of(const PointerFacts& facts, std::byte* data) {
  if (facts.managed != 0) return Allocation::Kind::Managed;
  if (facts.legacy_ipc != 0) return Allocation::Kind::Block;
  CUmemGenericAllocationHandle chunk = 0;
  if (driver().retain_chunk(&chunk, data) != CUDA_SUCCESS) return Allocation::Kind::Other;
  driver().release_chunk(chunk);
  return Allocation::Kind::Chunks;
}

}  // namespace

Device user_of(const void* data) {
  const Driver* calls = driver_in_use();
  if (calls == nullptr || data == nullptr) return {};
  const PointerFacts facts = inspect_pointer(*calls, data);
  return facts.memory_type != 0 ? Device::cuda(facts.ordinal) : Device{};
}

Allocation find_allocation(const std::byte* data, std::int64_t size) {
  const auto refuse = [&] {
    invalid("the {} bytes at {} do not lie in one allocation of a GPU", size,
            static_cast<const void*>(data));
  };
  Allocation found{.device = inspect_pointer(driver(), data).device(), .reaches_nic = true};
  if (!found.device.is_gpu()) refuse();
  const ContextScope scope(found.device);
  for (const std::byte* next = data; next < data + size; next = found.data + found.size) {
    const PointerFacts facts = inspect_pointer(driver(), next);
    CUdeviceptr base = 0;
    std::size_t length = 0;
    const bool may_go_on = found.chunks.empty() || found.kind == Allocation::Kind::Chunks;
    if (!may_go_on || facts.device() != found.device ||
        driver().address_range(&base, &length, address_of(next)) != CUDA_SUCCESS) {
      refuse();
    }
    if (found.chunks.empty()) {
      found.data = to_pointer(base);
      found.kind = kind_of(facts, found.data);
    }
    found.chunks.push_back(
        {static_cast<std::int64_t>(length), facts.buffer_id, block_id_of(found.kind, next)});
    found.size += found.chunks.back().size;
    found.reaches_nic = found.reaches_nic && facts.managed == 0 && may_reach_nic(next);
  }
  return found;
}

bool still_allocated(const Allocation& allocation) {
  const std::byte* start = allocation.data;
  for (const Allocation::Chunk& chunk : allocation.chunks) {
    const PointerFacts facts = inspect_pointer(driver(), start);
    if (facts.device() != allocation.device || facts.buffer_id != chunk.buffer_id ||
        block_id_of(allocation.kind, start) != chunk.block_id) {
      return false;
    }
    start += chunk.size;
  }
  return true;
}

std::shared_ptr<std::byte> allocate(Device device, std::int64_t size) {
  const ContextScope scope(device);
  CUdeviceptr address = 0;
  check(driver().allocate(&address, size),
        fmt::format("allocate {} on {}", format_bytes(size), to_string(device)));
  const std::shared_ptr<std::byte> block(
      to_pointer(address), [context = primary_context(device)](std::byte* data) {
        clean_up_in(context, [&] { driver().release_memory(address_of(data)); });
      });
  clear(device, block.get(), size);
  return block;
}

void clear(Device device, std::byte* data, std::int64_t size) {
  run_on_own_stream(device, [&](void* stream) {
    check(driver().set_bytes(address_of(data), 0, size, static_cast<CUstream>(stream)),
          "clear GPU memory");
  });
}

void prepare_for_nic(const Allocation& allocation) {
  // Chunks cannot have this attribute. Waiting for the caller's streams stands in for it.
  if (allocation.kind != Allocation::Kind::Block) return;
  const ContextScope scope(allocation.device);
  const unsigned on = 1;
  check(driver().set_pointer_attribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS,
                                       address_of(allocation.data)),
        "prepare GPU memory for a NIC");
}

Dmabuf export_dmabuf(const Allocation& allocation) {
  const std::int64_t page = ::sysconf(_SC_PAGESIZE);
  const auto lead = static_cast<std::int64_t>(address_of(allocation.data) % page);
  const ContextScope scope(allocation.device);
  int fd = -1;
  check(driver().export_range(&fd, address_of(allocation.data) - lead,
                              round_up(lead + allocation.size, page),
                              CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
        "export GPU memory as a dmabuf");
  return {FileDescriptor(fd), lead};
}

PinnedPages::PinnedPages(Device device, std::byte* data, std::int64_t size) {
  const ContextScope scope(device);
  check(driver().pin(data, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
        "pin host memory for a GPU");
  pinned_.reset(data, [context = primary_context(device)](std::byte* pages) {
    clean_up_in(context, [&] { driver().unpin(pages); });
  });
}

std::byte* PinnedPages::on(Device device) const {
  const ContextScope scope(device);
  CUdeviceptr address = 0;
  check(driver().pinned_address(&address, pinned_.get(), 0), "map pinned memory on a GPU");
  return to_pointer(address);
}

}  // namespace gpu

Device device_of(const void* data) {
  const gpu::Driver* calls = gpu::driver_in_use();
  return calls != nullptr && data != nullptr ? gpu::inspect_pointer(*calls, data).device()
                                             : Device{};
}

}  // namespace shardwire
