// The double's memory in other processes: IPC handles, and virtual memory with its files.
#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/gpu/double/model.hpp"

namespace shardwire::test::cuda {
namespace {

using Kind = Mapping::Kind;

struct IpcHandle {
  std::uint64_t serial = 0;
  pid_t process = 0;
  int fd = -1;
};

void require_peer_access(int gpu, int owner) {
  refuse_unless(gpu == owner || model().behaviour.peer_access, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
}

std::shared_ptr<Pages> open_pages(const IpcHandle& handle) {
  const std::string path =
      "/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.fd);
  // The descriptor may since have become anything else, which is best left unopened.
  std::array<char, 64> target{};
  refuse_unless(::readlink(path.c_str(), target.data(), target.size() - 1) > 0 &&
                    std::string_view(target.data()).starts_with("/memfd:gpu"),
                CUDA_ERROR_INVALID_HANDLE);
  FileDescriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  Pages::Label label;
  refuse_unless(::pread(file.get(), &label, sizeof label, 0) == sizeof label &&
                    label.serial == handle.serial && ::flock(file.get(), LOCK_SH | LOCK_NB) == 0,
                CUDA_ERROR_INVALID_HANDLE);
  return std::make_shared<Pages>(std::move(file));
}

ChunkHandle& chunk_of(CUmemGenericAllocationHandle handle) {
  const auto found = model().handles.find(handle);
  require(found != model().handles.end(), "no such handle");
  return found->second;
}

CUmemGenericAllocationHandle add_handle(std::shared_ptr<Pages> pages) {
  model().handles[++model().last_id] = {std::move(pages)};
  return model().last_id;
}

/// The chunks that make up exactly this range.
std::vector<Mapping*> whole_chunks(CUdeviceptr address, std::size_t size) {
  std::vector<Mapping*> chunks;
  CUdeviceptr next = address;
  for (; next < address + size; next += chunks.back()->size) {
    chunks.push_back(&mapping_from(next, Kind::Chunk));
  }
  require(size > 0 && next == address + size, "the range ends inside a chunk");
  return chunks;
}

bool any_mapped(CUdeviceptr address, std::size_t size) {
  const auto next = model().mappings.lower_bound(address);
  return mapping_at(address) || (next != model().mappings.end() && next->first < address + size);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    const Mapping& block = mapping_from(address, Kind::Block);
    require(block.gpu == current_context().gpu, "the block is another context's");
    const IpcHandle made{block.pages->label->serial, ::getpid(), block.pages->file.get()};
    *handle = {};
    std::memcpy(handle, &made, sizeof made);
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    IpcHandle parsed;
    std::memcpy(static_cast<void*>(&parsed), &handle, sizeof parsed);
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "flags must ask for lazy peer access");
    require(parsed.process != ::getpid(), "a process cannot open its own handle",
            CUDA_ERROR_INVALID_CONTEXT);
    const int gpu = current_context().gpu;
    for (const auto& [start, mapping] : model().mappings) {
      if (mapping->kind != Kind::Opened || mapping->handle != parsed.serial) continue;
      if (mapping->gpu != gpu) continue;
      ++mapping->opens;
      *address = start;
      return;
    }
    auto pages = open_pages(parsed);
    require_peer_access(gpu, pages->label->gpu);
    Mapping& opened = map_block(Kind::Opened, std::move(pages));
    opened.handle = parsed.serial;
    *address = opened.address;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    Mapping& opened = mapping_from(address, Kind::Opened);
    require(opened.gpu == current_context().gpu, "another context opened it");
    if (--opened.opens == 0) unmap_block(address);
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* wanted, unsigned long long flags) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    require(flags == 0 && size > 0 && size % kGranule == 0, "not a multiple of the granularity");
    require(wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
                wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            "not device memory");
    *handle = add_handle(std::make_shared<Pages>(Pages::Label{
        .size = size,
        .gpu = gpu_of(wanted->location.id),
        .for_nic = wanted->allocFlags.gpuDirectRDMACapable != 0,
        .shareable = wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR}));
  });
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* data) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    const auto mapping = mapping_at(std::bit_cast<CUdeviceptr>(data));
    refuse_unless(mapping && mapping->kind == Kind::Chunk, CUDA_ERROR_INVALID_VALUE);
    *handle = mapping->handle;
    ++model().handles.try_emplace(*handle, ChunkHandle{mapping->pages, 0}).first->second.references;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    if (--chunk_of(handle).references == 0) model().handles.erase(handle);
  });
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    const Pages& pages = *chunk_of(handle).pages;
    require(flags == 0 && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "not as a file");
    refuse_unless(pages.label->shareable && !pages.foreign, CUDA_ERROR_INVALID_VALUE);
    *static_cast<int*>(fd) = ::fcntl(pages.file.get(), F_DUPFD_CLOEXEC, 0);
  });
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType type) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    require(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, "not from a file");
    auto pages = std::make_shared<Pages>(
        FileDescriptor(::fcntl(std::bit_cast<std::intptr_t>(fd), F_DUPFD_CLOEXEC, 0)));
    refuse_unless(ordinal_of(pages->label->gpu) >= 0, CUDA_ERROR_INVALID_DEVICE);
    *handle = add_handle(std::move(pages));
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t alignment,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    require(flags == 0 && size > 0 && size % kHostPage == 0 && std::popcount(alignment) <= 1,
            "a wrong size or alignment");
    *address = reserve_addresses(size, std::max(alignment, kGranule));
  });
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    const auto found = model().reserved.find(address);
    require(found != model().reserved.end() && found->second == size, "not what was reserved");
    require(!any_mapped(address, size), "some of it is still mapped");
    model().reserved.erase(found);
    auto& ids = model().chunk_buffer_ids;
    ids.erase(ids.lower_bound(address), ids.lower_bound(address + size));
  });
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    const auto pages = chunk_of(handle).pages;
    require(flags == 0 && offset == 0 && address % kGranule == 0, "a wrong offset or alignment");
    require(size == pages->label->size, "only a whole chunk can be mapped",
            CUDA_ERROR_NOT_SUPPORTED);
    auto range = model().reserved.upper_bound(address);
    require(range != model().reserved.begin(), "the range is not reserved");
    --range;
    require(address + size <= range->first + range->second && !any_mapped(address, size),
            "the range is not reserved, or not free");
    add_mapping({Kind::Chunk, address, size, pages->bytes(), pages, pages->label->gpu}).handle =
        handle;
  });
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    for (const Mapping* chunk : whole_chunks(address, size)) remove_mapping(chunk->address);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* wanted,
                        std::size_t count) {
  return enter(__func__, Needs::Driver, [&](Lock&) {
    for (Mapping* chunk : whole_chunks(address, size)) {
      for (std::size_t i = 0; i < count; ++i) {
        require(wanted[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE, "not for a device");
        const int gpu = gpu_of(wanted[i].location.id);
        require_peer_access(gpu, chunk->gpu);
        chunk->access.at(gpu) = wanted[i].flags;
      }
    }
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace shardwire::test::cuda
