#include "gpu/ipc.hpp"

#include <algorithm>
#include <cstring>

#include "core/checked.hpp"
#include "gpu/driver.hpp"

namespace shardwire::gpu {
namespace {

/// A GPU that this process does not see may still be reachable, which only opening it shows.
void check_peer_access(Device device, const Uuid& owner_gpu) {
  const auto owner = std::ranges::find(devices(), owner_gpu, &DeviceFacts::uuid);
  if (owner == devices().end() || owner->device == device) return;
  int possible = 0;
  check(driver().can_access_peer(&possible, handle_of(device), handle_of(owner->device)),
        "query peer access");
  if (possible == 0) {
    fail(ErrorCode::Unsupported, "{} has no peer access to {}", to_string(device),
         to_string(owner->device));
  }
}

/// A reserved range, and the chunks that are mapped from its start on.
class ChunkMapping : Immovable {
 public:
  ChunkMapping(Device device, std::int64_t size) : context_(primary_context(device)), size_(size) {
    check(driver().reserve_addresses(&base_, size, 0, 0, 0), "reserve GPU addresses");
  }
  ~ChunkMapping() {
    clean_up_in(context_, [this] {
      CUdeviceptr address = base_;
      for (const std::int64_t size : mapped_) {
        driver().unmap_chunk(address, size);
        address += size;
      }
      driver().free_addresses(base_, size_);
    });
  }

  [[nodiscard]] CUdeviceptr base() const { return base_; }
  [[nodiscard]] std::size_t count() const { return mapped_.size(); }

  void append(const FileDescriptor& file, std::int64_t size) {
    CUmemGenericAllocationHandle chunk = 0;
    check(driver().import_chunk(&chunk, std::bit_cast<void*>(std::intptr_t{file.get()}),
                                CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
          "import a chunk of GPU memory");
    const CUresult result = driver().map_chunk(base_ + end_, size, 0, chunk, 0);
    driver().release_chunk(chunk);
    check(result, "map a chunk of GPU memory");
    mapped_.push_back(size);
    end_ += size;
  }

 private:
  CUcontext context_;
  std::int64_t size_;
  CUdeviceptr base_ = 0;
  std::int64_t end_ = 0;
  std::vector<std::int64_t> mapped_;
};

}  // namespace

Bytes export_block(const Allocation& allocation) {
  const ContextScope scope(allocation.device);
  CUipcMemHandle handle{};
  check(driver().ipc_export(&handle, address_of(allocation.data)), "export GPU memory");
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(&handle);
  return {bytes, bytes + sizeof handle};
}

FileDescriptor export_chunk(Device device, std::byte* data) {
  const ContextScope scope(device);
  CUmemGenericAllocationHandle chunk = 0;
  check(driver().retain_chunk(&chunk, data), "find a chunk of GPU memory");
  int fd = -1;
  const CUresult result =
      driver().export_chunk(&fd, chunk, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  driver().release_chunk(chunk);
  check(
      result,
      "export GPU memory as a file, as happens if its allocator chose fabric handles (PyTorch's "
      "expandable_segments and vLLM's sleep mode may; without them, or with copy=True, it works)");
  return FileDescriptor(fd);
}

Imported open_block(Device device, const Uuid& owner_gpu, ByteSpan handle) {
  CUipcMemHandle parsed{};
  if (handle.size() != sizeof parsed) invalid("a CUDA IPC handle of {} bytes", handle.size());
  std::memcpy(&parsed, handle.data(), sizeof parsed);
  check_peer_access(device, owner_gpu);
  const ContextScope scope(device);
  CUdeviceptr address = 0;
  check(driver().ipc_open(&address, parsed, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
        "open another process's GPU memory");
  return {to_pointer(address), [context = primary_context(device)](const std::byte* data) {
            clean_up_in(context, [&] { driver().ipc_close(address_of(data)); });
          }};
}

Imported open_chunks(Device device, const Uuid& owner_gpu, std::span<const std::int64_t> sizes,
                     const std::function<std::vector<FileDescriptor>(std::size_t)>& files) {
  check_peer_access(device, owner_gpu);
  std::int64_t total = 0;
  for (const std::int64_t size : sizes) total = checked_add(total, size);
  const ContextScope scope(device);
  const auto mapping = std::make_shared<ChunkMapping>(device, total);
  while (mapping->count() < sizes.size()) {
    const std::vector<FileDescriptor> some = files(mapping->count());
    if (some.empty() || some.size() > sizes.size() - mapping->count()) {
      invalid("the owner sent the wrong number of chunks");
    }
    for (const FileDescriptor& file : some) mapping->append(file, sizes[mapping->count()]);
  }
  const CUmemAccessDesc access{.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.cuda_index},
                               .flags = CU_MEM_ACCESS_FLAGS_PROT_READ};
  check(driver().set_access(mapping->base(), total, &access, 1), "open a GPU's way to the chunks");
  return {mapping, to_pointer(mapping->base())};
}

Imported open_own(Device device, const Allocation& allocation) {
  if (device != allocation.device) {
    if (allocation.kind != Allocation::Kind::Block) {
      fail(ErrorCode::Unsupported, "peer access within a process covers only cudaMalloc's memory");
    }
    check_peer_access(device, facts_of(allocation.device).uuid);
    const ContextScope scope(device);
    const CUresult result = driver().enable_peer_access(primary_context(allocation.device), 0);
    if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(result, "enable peer access");
  }
  return {Imported(), allocation.data};
}

}  // namespace shardwire::gpu
