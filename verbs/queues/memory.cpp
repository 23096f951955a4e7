#include "verbs/queues/memory.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "gpu/devices.hpp"
#include "verbs/devices/locked_memory.hpp"

namespace shardwire::verbs {
namespace {

using transport::Access;

// Peers see only a pointer's offset in its huge page. A NIC can map pages that large only if the
// address that it is given shares that offset.
constexpr std::uint64_t kHugePageBytes = 2 * kMiB;
constexpr std::uint64_t kRandomHugePages = 1U << 24U;

unsigned rights_for(Access access) {
  // libibverbs drops relaxed ordering where the kernel or the device lacks it.
  constexpr unsigned kRelaxed = IBV_ACCESS_RELAXED_ORDERING;
  switch (access) {
    case Access::Destination:
      return kRelaxed | IBV_ACCESS_LOCAL_WRITE;
    case Access::Published:
      return kRelaxed | IBV_ACCESS_REMOTE_READ;
    case Access::Both:
      return kRelaxed | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
    case Access::Writable:  // Not relaxed: the READ that ends a write must not overtake it.
      return IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  }
  return 0;
}

/// What work requests call the byte at `start`.
std::uint64_t address_for(Access access, const std::byte* start) {
  const auto pointer = reinterpret_cast<std::uintptr_t>(start);
  if (access == Access::Destination) return pointer;
  // Keys get reused. A random address keeps a stale one from writing to its successor's memory.
  const std::uint64_t page = access == Access::Writable ? random_id() % kRandomHugePages : 0;
  return (page * kHugePageBytes) + (pointer % kHugePageBytes);
}

transport::LinkModel model_for(const RegionKeys& keys, transport::LinkModel model) {
  model.writable = keys.writable;
  return model;
}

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

[[noreturn]] void fail_on_gpu(const Device& device, bool dmabuf, int number) {
  const char* remedy = dmabuf ? "it takes Linux 5.12 or later, and a NIC that supports it"
                              : "load it with `modprobe nvidia-peermem`";
  if (number == ENOMEM)
    remedy = "the GPU's BAR1 may be full (see `nvidia-smi -q`), or `ulimit -l` too low";
  fail(ErrorCode::Unsupported, "{} refuses the memory ({}); {}", device.name(), errno_text(number),
       remedy);
}

Distance distance_between(const Topology& topology, const Device& device,
                          const transport::Memory& memory) {
  return memory.device.is_gpu()
             ? topology.to_gpu(device.name(), gpu::facts_of(memory.device).bus_id)
             : topology.to_host_memory(device.name(), memory.data);
}

}  // namespace

PinnedMemory::PinnedMemory(const Hardware& hardware, std::uint64_t owner,
                           const transport::Memory& memory, Access access,
                           const gpu::Dmabuf* dmabuf, const std::set<const Device*>& only)
    : Registration(memory),
      access_(access),
      remote_keys_{.owner = owner,
                   .writable = access == Access::Writable,
                   .on_gpu = memory.device.is_gpu()} {
  for (const auto& device : hardware.devices) {
    local_keys_.emplace_back();
    remote_keys_.devices.emplace_back();
    remote_keys_.distances.push_back(Distance::Far);
    if (!only.empty() && !only.contains(device.get())) continue;
    if (const int number = pin(*device, dmabuf); number != 0) {
      regions_.clear();
      if (memory.device.is_gpu()) fail_on_gpu(*device, dmabuf != nullptr, number);
      fail_to_register(memory, *device,
                       only.empty() ? std::ssize(hardware.devices) : std::ssize(only), number);
    }
    remote_keys_.distances.back() = distance_between(hardware.topology, *device, memory);
  }
}

int PinnedMemory::pin(const Device& device, const gpu::Dmabuf* dmabuf) {
  // Nothing promises that nvidia-peermem takes any address but the true one.
  const bool peermem = memory().device.is_gpu() && dmabuf == nullptr;
  const unsigned rights = rights_for(access_);
  Chunks& local = local_keys_.back();
  Chunks& remote = remote_keys_.devices.back();
  for (std::int64_t offset = 0; offset < memory().size; offset = local.back().end()) {
    const auto size = std::min<std::uint64_t>(memory().size - offset, device.limits().max_mr_size);
    std::byte* start = memory().data + offset;
    const std::uint64_t address =
        peermem ? reinterpret_cast<std::uintptr_t>(start) : address_for(access_, start);
    Handle<ibv_mr> region(
        dmabuf != nullptr
            ? driver().reg_dmabuf_mr(device.domain(), dmabuf->offset + offset, size, address,
                                     dmabuf->file.get(), static_cast<int>(rights))
            : driver().reg_mr_iova(device.domain(), start, size, address, rights));
    if (!region) return errno != 0 ? errno : EIO;
    local.push_back({offset, static_cast<std::int64_t>(size), address, region->lkey});
    remote.push_back({offset, static_cast<std::int64_t>(size), address, region->rkey});
    regions_.push_back(std::move(region));
  }
  return 0;
}

Bytes PinnedMemory::describe() const {
  return is_published(access_) ? encode(remote_keys_) : Bytes();
}

PeerMemory::PeerMemory(transport::RegionId id, std::int64_t size, const transport::LinkModel& model,
                       RegionKeys keys, const std::vector<PortAddress>& ports)
    : RemoteMemory(id, size, model_for(keys, model)), keys_(std::move(keys)) {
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
