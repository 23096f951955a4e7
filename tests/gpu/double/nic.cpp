// The double's memory as a NIC reaches it.
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "tests/gpu/double/model.hpp"

namespace shardwire::test::cuda {
namespace {

/// Some bytes of one mapping.
struct Stretch {
  std::weak_ptr<Mapping> mapping;
  std::shared_ptr<Pages> pages;
  std::byte* bytes = nullptr;
  std::uint64_t size = 0;
};

/// What the file of a dmabuf holds.
struct Exported {
  CUdeviceptr address = 0;
  std::uint64_t size = 0;
  std::uint64_t newest_id = 0;
  std::int64_t process = 0;
};

/// Empty unless the range lies in the host pages of one block, or in chunks of one GPU, and all of
/// it was made fit for a NIC.
std::vector<Stretch> stretches_of(CUdeviceptr address, std::uint64_t size) {
  std::vector<Stretch> stretches;
  for (const CUdeviceptr end = address + size; address < end; address += stretches.back().size) {
    const auto after = model().mappings.lower_bound(aligned_up(address + 1, kHostPage));
    if (after == model().mappings.begin()) return {};
    const auto& mapping = std::prev(after)->second;
    const CUdeviceptr stop = aligned_up(mapping->address + mapping->size, kHostPage);
    const bool whole_block =
        mapping->kind == Mapping::Kind::Block && stretches.empty() && end <= stop;
    if (address >= stop || (!whole_block && mapping->kind != Mapping::Kind::Chunk) ||
        !mapping->pages->label->for_nic ||
        (!stretches.empty() && stretches.back().pages->label->gpu != mapping->gpu)) {
      return {};
    }
    const auto offset = static_cast<std::int64_t>(address - mapping->address);
    stretches.push_back(
        {mapping, mapping->pages, mapping->bytes + offset, std::min(end, stop) - address});
  }
  return stretches;
}

void flush_writes(int gpu) {
  for (const NicWrite& write : model().unflushed.at(gpu)) {
    std::ranges::copy(write.bytes, write.destination);
  }
  model().unflushed.at(gpu).clear();
}

class Pinning final : public NicPages {
 public:
  Pinning(std::vector<Stretch> stretches, std::uint64_t bar_bytes, bool revocable)
      : stretches_(std::move(stretches)),
        gpu_(stretches_.front().pages->label->gpu),
        bar_bytes_(bar_bytes),
        revocable_(revocable) {
    model().bar_bytes.at(gpu_) += bar_bytes_;
  }
  ~Pinning() override {
    const Lock lock(model().mutex);
    model().bar_bytes.at(gpu_) -= bar_bytes_;
  }

  [[nodiscard]] int gpu() const override { return gpu_; }

  bool read(std::uint64_t offset, void* data, std::size_t size) override {
    const Lock lock(model().mutex);
    // PCIe lets no read overtake a write.
    flush_writes(gpu_);
    auto* next = static_cast<std::byte*>(data);
    return visit(offset, size, [&](const Stretch&, const std::byte* bytes, std::size_t length) {
      next = model().behaviour.nic_reaches ? std::copy_n(bytes, length, next)
                                           : std::fill_n(next, length, std::byte{0xff});
    });
  }

  bool write(std::uint64_t offset, const void* data, std::size_t size) override {
    const Lock lock(model().mutex);
    const auto* next = static_cast<const std::byte*>(data);
    return visit(offset, size, [&](const Stretch& stretch, std::byte* bytes, std::size_t length) {
      if (!model().behaviour.nic_reaches) return;
      model().unflushed.at(gpu_).push_back({stretch.pages, bytes, {next, next + length}});
      if (!model().behaviour.needs_flush) flush_writes(gpu_);
      next += length;
    });
  }

 private:
  template <class Visitor>
  bool visit(std::uint64_t offset, std::size_t size, const Visitor& visitor) const {
    for (const Stretch& stretch : stretches_) {
      if (revocable_ && stretch.mapping.expired()) return false;
      const std::uint64_t skipped = std::min(offset, stretch.size);
      const std::size_t length = std::min(size, stretch.size - skipped);
      if (length > 0) visitor(stretch, stretch.bytes + skipped, length);
      offset -= skipped;
      size -= length;
    }
    return size == 0;
  }

  std::vector<Stretch> stretches_;
  int gpu_;
  std::uint64_t bar_bytes_;
  bool revocable_;
};

std::unique_ptr<NicPages> refuse_pinning(int number) {
  errno = number;
  return nullptr;
}

std::unique_ptr<NicPages> pin(CUdeviceptr address, std::uint64_t size, bool revocable,
                              std::uint64_t newest_id) {
  std::vector<Stretch> stretches = stretches_of(address, size);
  if (stretches.empty()) return refuse_pinning(EFAULT);
  for (const Stretch& stretch : stretches) {
    const auto mapping = stretch.mapping.lock();
    if (mapping->buffer_id > newest_id) return refuse_pinning(EINVAL);
    if (mapping->kind == Mapping::Kind::Block && !mapping->sync_memops) {
      violate("a NIC was given a block without CU_POINTER_ATTRIBUTE_SYNC_MEMOPS");
    }
  }
  const std::uint64_t bar_bytes = aligned_up((address % kBarPage) + size, kBarPage);
  const int gpu = stretches.front().pages->label->gpu;
  if (model().bar_bytes.at(gpu) + bar_bytes > model().behaviour.bar_bytes) {
    return refuse_pinning(ENOMEM);
  }
  return std::make_unique<Pinning>(std::move(stretches), bar_bytes, revocable);
}

}  // namespace

std::unique_ptr<NicPages> attach_dmabuf(int fd, std::uint64_t offset, std::uint64_t size) {
  Exported range;
  if (::pread(fd, &range, sizeof range, 0) != sizeof range || range.process != ::getpid()) {
    return refuse_pinning(EBADF);
  }
  if (size == 0 || size > range.size || offset > range.size - size) return refuse_pinning(EINVAL);
  return pin(range.address + offset, size, false, range.newest_id);
}

std::unique_ptr<NicPages> pin_with_peermem(CUdeviceptr address, std::uint64_t size) {
  if (!model().behaviour.peermem) return refuse_pinning(EFAULT);
  return pin(address, size, true, model().last_id);
}

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuMemGetHandleForAddressRange(void* fd, CUdeviceptr address, std::size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    refuse_unless(model().behaviour.dmabuf && flags == 0, CUDA_ERROR_NOT_SUPPORTED);
    require(type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, "not as a dmabuf");
    require(address % kHostPage == 0 && size % kHostPage == 0, "not whole host pages");
    refuse_unless(!stretches_of(address, size).empty(), CUDA_ERROR_INVALID_VALUE);
    FileDescriptor file(::memfd_create("dmabuf", MFD_CLOEXEC));
    const Exported range{address, size, model().last_id, ::getpid()};
    refuse_unless(::write(file.get(), &range, sizeof range) == sizeof range,
                  CUDA_ERROR_OPERATING_SYSTEM);
    *static_cast<int*>(fd) = file.release();
  });
}

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget target,
                                    CUflushGPUDirectRDMAWritesScope scope) {
  return enter(__func__, Needs::Context, [&](Lock&) {
    require(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX &&
                scope >= CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
            "no such target or scope");
    flush_writes(current_context().gpu);
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace shardwire::test::cuda
