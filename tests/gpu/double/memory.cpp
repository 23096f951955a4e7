// The double's addresses, its blocks, and pinned host memory.
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/gpu/double/model.hpp"

namespace shardwire::test::cuda {
namespace {

using Kind = Mapping::Kind;

constexpr std::uint64_t kLargestAllocation = std::uint64_t{16} << 30U;
/// A real driver packs blocks up to this size into shared pages, at multiples of 512 bytes.
constexpr std::uint64_t kSmallBlock = 1 << 20;
constexpr std::uint64_t kSmallBlockLead = 512;

std::uint64_t file_size_for(std::uint64_t size) {
  return kHostPage + aligned_up(kSmallBlockLead + size, kBarPage);
}

Pages::Label* map_file(int fd, std::uint64_t size) {
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  refuse_unless(data != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  return static_cast<Pages::Label*>(data);
}

CUdeviceptr allocate(Kind kind, std::size_t size) {
  require(size > 0, "an allocation of no bytes");
  const int gpu = current_context().gpu;
  auto pages = std::make_shared<Pages>(
      Pages::Label{.size = size, .gpu = gpu, .for_nic = kind == Kind::Block});
  if (kind != Kind::Managed) return map_block(kind, std::move(pages)).address;
  std::byte* bytes = pages->bytes();
  return add_mapping({kind, std::bit_cast<CUdeviceptr>(bytes), size, bytes, std::move(pages), gpu})
      .address;
}

/// The registration that holds a host address.
std::shared_ptr<Mapping> pinned_at(std::byte* data) {
  auto after = model().pinned.upper_bound(data);
  if (after == model().pinned.begin()) return nullptr;
  const auto mapping = mapping_at((--after)->second);
  return data < mapping->bytes + mapping->size ? mapping : nullptr;
}

bool host_has(void* data, std::size_t size) {
  const std::size_t lead = std::bit_cast<std::uintptr_t>(data) % kHostPage;
  return ::msync(static_cast<std::byte*>(data) - lead, lead + size, MS_ASYNC) == 0;
}

template <class Value>
void answer(void* place, Value value) {
  std::memcpy(place, &value, sizeof value);
}

std::uint64_t buffer_id_of(const Mapping& mapping) {
  if (mapping.kind != Kind::Chunk) return mapping.buffer_id;
  return model().chunk_buffer_ids.try_emplace(mapping.address, mapping.buffer_id).first->second;
}

void describe(const Mapping* mapping, CUpointer_attribute attribute, void* place) {
  const auto is = [&](Kind kind) { return mapping != nullptr && mapping->kind == kind; };
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      answer<unsigned>(place, mapping == nullptr ? 0
                              : is(Kind::Pinned) ? CU_MEMORYTYPE_HOST
                                                 : CU_MEMORYTYPE_DEVICE);
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      answer<int>(place, mapping != nullptr ? ordinal_of(mapping->gpu) : CU_DEVICE_INVALID);
      break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      answer<std::uint64_t>(place, mapping != nullptr ? buffer_id_of(*mapping) : 0);
      break;
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      answer<std::uint64_t>(place, is(Kind::Chunk) ? mapping->pages->label->serial : 0);
      break;
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      answer<unsigned>(place, is(Kind::Managed) ? 1 : 0);
      break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      answer<bool>(place, is(Kind::Block));
      break;
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      answer<bool>(place, (is(Kind::Block) || is(Kind::Chunk)) && mapping->pages->label->for_nic);
      break;
    default:
      throw Refusal{CUDA_ERROR_INVALID_VALUE, "the double lacks this attribute"};
  }
}

}  // namespace

Pages::Pages(const Label& wanted) : file(::memfd_create("gpu", MFD_CLOEXEC)) {
  const std::uint64_t size = file_size_for(wanted.size);
  refuse_unless(wanted.size <= kLargestAllocation && ::ftruncate(file.get(), size) == 0,
                CUDA_ERROR_OUT_OF_MEMORY);
  label = map_file(file.get(), size);
  *label = wanted;
  label->serial = (std::uint64_t{static_cast<unsigned>(::getpid())} << 32U) | ++model().last_id;
  // Fresh memory is not cleared. Spoiling its start shows that, and is cheap.
  std::memset(bytes(), 0xcd, std::min(size - kHostPage, kBarPage));
}

Pages::Pages(FileDescriptor opened) : foreign(true) {
  Label seen;
  struct stat status{};
  refuse_unless(::pread(opened.get(), &seen, sizeof seen, 0) == sizeof seen &&
                    ::fstat(opened.get(), &status) == 0 &&
                    std::cmp_equal(status.st_size, file_size_for(seen.size)),
                CUDA_ERROR_INVALID_VALUE);
  // The mapping keeps the open file, and with it any lock.
  label = map_file(opened.get(), status.st_size);
}

Pages::~Pages() {
  ::munmap(label, file_size_for(label->size));
}

/// The lowest that is free, so that addresses are soon used again.
CUdeviceptr reserve_addresses(std::uint64_t size, std::uint64_t alignment) {
  CUdeviceptr address = aligned_up(model().first_address, alignment);
  for (const auto& [start, length] : model().reserved) {
    if (address + size <= start) break;
    address = std::max(address, CUdeviceptr{aligned_up(start + length, alignment)});
  }
  refuse_unless(size <= kAddressSpace && in_address_space(address + size - 1),
                CUDA_ERROR_OUT_OF_MEMORY);
  model().reserved[address] = size;
  return address;
}

bool in_address_space(CUdeviceptr address) {
  return model().initialised && address - model().first_address < kAddressSpace;
}

std::shared_ptr<Mapping> mapping_at(CUdeviceptr address) {
  auto after = model().mappings.upper_bound(address);
  if (after == model().mappings.begin()) return nullptr;
  const auto& mapping = (--after)->second;
  return address - mapping->address < mapping->size ? mapping : nullptr;
}

Mapping& mapping_from(CUdeviceptr address, Kind kind) {
  const auto found = model().mappings.find(address);
  require(found != model().mappings.end() && found->second->kind == kind,
          "nothing of the right kind starts at this address");
  return *found->second;
}

Mapping& add_mapping(Mapping mapping) {
  mapping.buffer_id = ++model().last_id;
  auto& place = model().mappings[mapping.address];
  place = std::make_shared<Mapping>(std::move(mapping));
  return *place;
}

void remove_mapping(CUdeviceptr address) {
  if (model().mappings.extract(address).mapped().use_count() > 1) {
    violate("memory was unmapped while a kernel or a copy used it");
  }
}

Mapping& map_block(Kind kind, std::shared_ptr<Pages> pages) {
  const std::uint64_t size = pages->label->size;
  const bool small = size <= kSmallBlock;
  const std::uint64_t lead = small ? kSmallBlockLead : 0;
  const std::uint64_t unit = small ? kBarPage : kGranule;
  const CUdeviceptr start = reserve_addresses(aligned_up(lead + size, unit), unit);
  std::byte* bytes = pages->bytes() + lead;
  return add_mapping({kind, start + lead, size, bytes, std::move(pages), current_context().gpu});
}

void unmap_block(CUdeviceptr address) {
  remove_mapping(address);
  model().reserved.erase(address / kBarPage * kBarPage);
}

bool kernel_may_touch(const Mapping& mapping, int gpu, bool write) {
  switch (mapping.kind) {
    case Kind::Block:
      return mapping.gpu == gpu || model().contexts.at(gpu).peers.at(mapping.gpu);
    case Kind::Managed:
      return true;
    case Kind::Chunk:
    case Kind::Pinned:
      return mapping.access.at(gpu) == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
             (mapping.access.at(gpu) == CU_MEM_ACCESS_FLAGS_PROT_READ && !write);
    default:
      return mapping.gpu == gpu;
  }
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  return enter(__func__, Needs::Context, [&](Lock&) { *address = allocate(Kind::Block, size); });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, std::size_t size, CUstream /*stream*/) {
  return enter(__func__, Needs::Context, [&](Lock&) { *address = allocate(Kind::Pooled, size); });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned /*flags*/) {
  return enter(__func__, Needs::Context, [&](Lock&) { *address = allocate(Kind::Managed, size); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return enter(__func__, Needs::Context, [&](Lock& lock) {
    finish_all(current_context(), lock);
    auto mapping = mapping_at(address);
    require(mapping && mapping->address == address && mapping->kind <= Kind::Managed,
            "no allocation starts at this address");
    const auto pages = std::exchange(mapping, nullptr)->pages;
    // Each importer has a shared lock, which ends with its process at the latest.
    if (::flock(pages->file.get(), LOCK_EX | LOCK_NB) != 0) {
      violate("cuMemFree: another process still has the block open");
    }
    pages->label->serial = 0;
    unmap_block(address);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    const auto mapping = mapping_at(address);
    refuse_unless(mapping != nullptr, CUDA_ERROR_NOT_FOUND);
    if (base != nullptr) *base = mapping->address;
    if (size != nullptr) *size = mapping->size;
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** places,
                                CUdeviceptr address) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    auto mapping = mapping_at(address);
    if (!mapping) mapping = pinned_at(std::bit_cast<std::byte*>(address));
    for (unsigned i = 0; i < count; ++i) describe(mapping.get(), attributes[i], places[i]);
  });
}

CUresult cuPointerSetAttribute(const void* value, CUpointer_attribute attribute,
                               CUdeviceptr address) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    const auto mapping = mapping_at(address);
    require(mapping && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, "no such attribute there");
    refuse_unless(mapping->kind != Kind::Chunk, CUDA_ERROR_NOT_SUPPORTED);
    mapping->sync_memops = *static_cast<const unsigned*>(value) != 0;
  });
}

/// Kernels find the memory at another address than the host does, as they may on a real GPU.
CUresult cuMemHostRegister(void* data, std::size_t size, unsigned flags) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    auto* bytes = static_cast<std::byte*>(data);
    const auto host = std::bit_cast<CUdeviceptr>(data);
    require(size > 0 && !in_address_space(host) && host_has(data, size), "not host memory");
    const auto next = model().pinned.lower_bound(bytes);
    require(!pinned_at(bytes) && (next == model().pinned.end() || next->first >= bytes + size),
            "some of it is registered already", CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
    const std::uint64_t lead = host % kHostPage;
    const CUdeviceptr address = reserve_addresses(lead + size, kBarPage) + lead;
    Mapping& mapping =
        add_mapping({Kind::Pinned, address, size, bytes, nullptr, current_context().gpu});
    model().pinned[bytes] = address;
    for (int gpu = 0; gpu < kGpus && (flags & CU_MEMHOSTREGISTER_DEVICEMAP) != 0; ++gpu) {
      if (gpu != mapping.gpu && (flags & CU_MEMHOSTREGISTER_PORTABLE) == 0) continue;
      mapping.access.at(gpu) = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    }
  });
}

CUresult cuMemHostUnregister(void* data) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    const auto entry = model().pinned.extract(static_cast<std::byte*>(data));
    require(!entry.empty(), "no registration starts here", CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
    const std::uint64_t size = mapping_at(entry.mapped())->size;
    unmap_block(entry.mapped());
    require(host_has(data, size), "the host unmapped the memory while it was registered");
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned flags) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    const auto mapping = pinned_at(static_cast<std::byte*>(data));
    require(flags == 0 && mapping && kernel_may_touch(*mapping, current_context().gpu, false),
            "the memory is not mapped for this context");
    *address = mapping->address + (static_cast<std::byte*>(data) - mapping->bytes);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace shardwire::test::cuda
