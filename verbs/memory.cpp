#include "verbs/memory.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "verbs/locked_memory.hpp"

namespace shardwire::verbs {
namespace {

// Peers see only a pointer's offset in its huge page. A NIC can map pages that large only if the
// address that it is given shares that offset.
constexpr std::uint64_t kHugePageBytes = 2 * kMiB;

std::int64_t whole_pages(const transport::Memory& memory) {
  const std::int64_t page = ::sysconf(_SC_PAGESIZE);
  const auto lead = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(memory.data) % page);
  return round_up(checked_add(memory.size, lead), page);
}

[[noreturn]] void fail_to_register(const transport::Memory& memory, const Device& device,
                                   std::int64_t device_count, int number) {
  const std::string action = fmt::format(
      "register {} with {}{}", format_bytes(memory.size), device.name(),
      device_count > 1 ? fmt::format(" (one of {} devices, which each lock it)", device_count)
                       : "");
  if (number == EFAULT) {
    fail(ErrorCode::System,
         "cannot {}: the kernel cannot pin it; it must be mapped, writable if it is a "
         "destination, and not a shared mapping of a file",
         action);
  }
  fail_pinning(action, number, checked_multiply(whole_pages(memory), device_count));
}

}  // namespace

PinnedMemory::PinnedMemory(const Hardware& hardware, std::uint64_t owner,
                           const transport::Memory& memory, transport::Access access)
    : Registration(memory), access_(access), keys_{.owner = owner} {
  for (const auto& device : hardware.devices) {
    if (const int number = pin(*device); number != 0) {
      regions_.clear();
      fail_to_register(memory, *device, std::ssize(hardware.devices), number);
    }
  }
}

int PinnedMemory::pin(const Device& device) {
  const bool published = access_ == transport::Access::Published;
  // libibverbs drops relaxed ordering where the kernel or the device lacks it.
  const unsigned rights =
      (published ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE) | IBV_ACCESS_RELAXED_ORDERING;
  Chunks& chunks = keys_.devices.emplace_back();
  for (std::int64_t offset = 0; offset < memory().size; offset = chunks.back().end()) {
    const auto size = std::min<std::uint64_t>(memory().size - offset, device.limits().max_mr_size);
    std::byte* start = memory().data + offset;
    const auto pointer = reinterpret_cast<std::uintptr_t>(start);
    // A destination keeps its true address: mlx5 may deliver tiny READs to it with the CPU.
    const std::uint64_t address = published ? pointer % kHugePageBytes : pointer;
    Handle<ibv_mr> region(driver().reg_mr_iova(device.domain(), start, size, address, rights));
    if (!region) return errno != 0 ? errno : EIO;
    chunks.push_back({.offset = offset,
                      .size = static_cast<std::int64_t>(size),
                      .address = address,
                      .key = published ? region->rkey : region->lkey});
    regions_.push_back(std::move(region));
  }
  return 0;
}

Bytes PinnedMemory::describe() const {
  return access_ == transport::Access::Published ? encode(keys_) : Bytes();
}

PeerMemory::PeerMemory(transport::RegionId id, std::int64_t size, const transport::LinkModel& model,
                       RegionKeys keys, const std::vector<PortAddress>& ports)
    : RemoteMemory(id, size, model), keys_(std::move(keys)) {
  for (const PortAddress& port : ports) {
    if (port.device >= keys_.devices.size() || keys_.devices[port.device].empty()) {
      invalid("the description of region {} has no keys for {}", id, port.name);
    }
    if (const std::int64_t covered = keys_.devices[port.device].back().end(); covered != size) {
      invalid("region {} has {} bytes, but its keys cover {}", id, size, covered);
    }
  }
}

}  // namespace shardwire::verbs
