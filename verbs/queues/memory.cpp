#include "verbs/queues/memory.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <utility>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/log.hpp"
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

/// The kernel's answers for a device that has failed or been removed.
bool is_fault_of_device(int number) {
  return number == EIO || number == ENODEV;
}

}  // namespace

PinnedMemory::PinnedMemory(const Hardware& hardware, const transport::Memory& memory, Access access,
                           RegionKeys keys)
    : Registration(memory),
      hardware_(&hardware),
      access_(access),
      keyed_(hardware.devices.size()),
      local_keys_(hardware.devices.size()),
      refusals_(hardware.devices.size()),
      remote_keys_(std::move(keys)) {
  remote_keys_.writable = access == Access::Writable;
  remote_keys_.devices.resize(hardware.devices.size());
  remote_keys_.distances.resize(hardware.devices.size(), Distance::Far);
}

PinnedMemory::PinnedMemory(const Hardware& hardware, std::uint64_t owner,
                           const transport::Memory& memory, Access access,
                           const std::set<const Device*>& only)
    : PinnedMemory(hardware, memory, access, RegionKeys{.owner = owner}) {
  const std::int64_t count = only.empty() ? std::ssize(hardware.devices) : std::ssize(only);
  std::int64_t failed = 0;
  for (std::uint32_t index = 0; index < hardware.devices.size(); ++index) {
    const Device& device = *hardware.devices[index];
    if (only.empty() || only.contains(&device)) {
      const int number = pin(index, nullptr);
      if (number == 0) {
        remote_keys_.distances[index] =
            hardware.topology.to_host_memory(device.name(), memory.data);
        continue;
      }
      if (!is_fault_of_device(number) || ++failed == count) {
        regions_.clear();
        fail_to_register(memory, device, count, number);
      }
      static OnceLog once;
      once.log(device.name(), LogLevel::Warning,
               fmt::format("doing without {}, which registers no memory: {}", device.name(),
                           errno_text(number)));
    }
    is_partial_ = true;
    keyed_[index] = Keyed::Refused;
  }
}

PinnedMemory::PinnedMemory(const Hardware& hardware, std::uint64_t owner,
                           const gpu::Allocation& allocation, Access access, std::uint64_t id)
    : PinnedMemory(hardware,
                   {.data = allocation.data, .size = allocation.size, .device = allocation.device},
                   access, RegionKeys{.owner = owner, .on_gpu = true, .id = id}) {
  is_partial_ = true;
  const std::string& bus_id = gpu::facts_of(allocation.device).bus_id;
  for (std::uint32_t index = 0; index < hardware.devices.size(); ++index) {
    remote_keys_.distances[index] =
        hardware.topology.to_gpu(hardware.devices[index]->name(), bus_id);
    remote_keys_.on_request.push_back(index);
    keyed_[index] = Keyed::OnRequest;
  }
}

void PinnedMemory::add_keys(std::uint32_t device, const gpu::Dmabuf* dmabuf) {
  if (const int number = pin(device, dmabuf); number != 0) {
    fail_on_gpu(*hardware_->devices[device], dmabuf != nullptr, number);
  }
}

void PinnedMemory::refuse(std::uint32_t device) {
  const std::lock_guard lock(mutex_);
  std::erase(remote_keys_.on_request, device);
  refusals_[device].renew();
}

Keyed PinnedMemory::keyed(std::uint32_t device, Clock::time_point when) const {
  const Keyed keyed = keyed_[device];
  return keyed == Keyed::OnRequest && refusals_[device].holds_at(when) ? Keyed::Refused : keyed;
}

int PinnedMemory::pin(std::uint32_t index, const gpu::Dmabuf* dmabuf) {
  const Device& device = *hardware_->devices[index];
  // Nothing promises that nvidia-peermem takes any address but the true one.
  const bool peermem = memory().device.is_gpu() && dmabuf == nullptr;
  const unsigned rights = rights_for(access_);
  Chunks local;
  Chunks remote;
  std::vector<Handle<ibv_mr>> regions;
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
    regions.push_back(std::move(region));
  }
  std::ranges::move(regions, std::back_inserter(regions_));
  local_keys_[index] = std::move(local);
  const std::lock_guard lock(mutex_);
  remote_keys_.devices[index] = std::move(remote);
  std::erase(remote_keys_.on_request, index);
  keyed_[index] = Keyed::Yes;
  return 0;
}

Bytes PinnedMemory::describe() const {
  const std::lock_guard lock(mutex_);
  return is_published(access_) ? encode(remote_keys_) : Bytes();
}

PeerMemory::PeerMemory(transport::RegionId id, std::int64_t size, const transport::LinkModel& model,
                       RegionKeys keys, const std::vector<PortAddress>& ports)
    : RemoteMemory(id, size, model_for(keys, model)),
      keys_(std::move(keys)),
      refusals_(keys_.devices.size()),
      is_partial_(std::ranges::any_of(keys_.devices, &Chunks::empty)) {
  for (const PortAddress& port : ports) {
    if (port.device >= keys_.devices.size()) {
      invalid("the description of region {} has no keys for {}", id, port.name);
    }
  }
  for (const Chunks& chunks : keys_.devices) {
    if (!chunks.empty() && chunks.back().end() != size) {
      invalid("region {} has {} bytes, but its keys cover {}", id, size, chunks.back().end());
    }
  }
  for (std::uint32_t device = 0; device < keys_.devices.size(); ++device) {
    if (std::ranges::count(keys_.on_request, device) == 0) settle(device, {});
  }
}

Keyed PeerMemory::keyed(std::uint32_t device, Clock::time_point when) const {
  if (!keys_.devices[device].empty()) return Keyed::Yes;
  return keys_.on_gpu && !refusals_[device].holds_at(when) ? Keyed::OnRequest : Keyed::Refused;
}

void PeerMemory::settle(std::uint32_t device, const Chunks& chunks) const {
  if (!keys_.devices[device].empty()) return;
  if (!chunks.empty() && chunks.back().end() == size()) {
    keys_.devices[device] = chunks;
  } else {
    refusals_[device].renew();
  }
}

}  // namespace shardwire::verbs
