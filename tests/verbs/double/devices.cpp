// Devices, ports, protection domains and memory regions.
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "tests/verbs/double/model.hpp"

namespace shardwire::test::nic {
namespace {

constexpr int kGidTableLength = 16;

const PortSpec* find_port(const ibv_context* context, std::uint32_t number) {
  const auto& ports = device_of(context).spec.ports;
  return number >= 1 && number <= ports.size() ? &ports[number - 1] : nullptr;
}

bool exceeds_memlock(const Model& nic, std::uint64_t bytes) {
  for (const auto& [handle, region] : nic.regions) bytes += region.length;
  rlimit limit{};
  return nic.behaviour.obeys_memlock && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0 &&
         bytes > limit.rlim_cur;
}

/// `start` is the region's pointer, or its offset in a dmabuf. Returns an errno, or 0.
int check_region(const Region& region, std::uint64_t start) {
  Model& nic = model();
  if (region.length == 0 || region.length > device_of(region.pd->context).spec.max_region) {
    return nic.violate("a region is empty or above max_mr_size");
  }
  if ((region.address - start) % ::sysconf(_SC_PAGESIZE) != 0) {
    return nic.violate("a region's iova and start differ in their page offset");
  }
  if ((region.access & IBV_ACCESS_REMOTE_WRITE) != 0 &&
      (region.access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    return nic.violate("remote write without local write");
  }
  if (const int number = nic.fault(Call::RegisterMemory)) return number;
  if (device_of(region.pd->context).dead) return EIO;
  return exceeds_memlock(nic, region.length) ? ENOMEM : 0;
}

ibv_mr* add_region(Region region) {
  if (region.on_gpu) {
    const DeviceSpec& spec = device_of(region.pd->context).spec;
    const Place gpu = place_of_gpu(region);
    if (gpu.host != spec.place.host) return refuse(model().violate("the GPU is in another host"));
    if (gpu.pcie_switch != spec.place.pcie_switch && !spec.reaches_far_gpus) {
      region.on_gpu.reset();
      return refuse(EOPNOTSUPP);
    }
  }
  const std::uint32_t handle = model().next_number++;
  region.context = region.pd->context;
  region.handle = region.lkey = handle;
  region.rkey = handle | kRemoteKeyBit;
  return &(model().regions[handle] = std::move(region));
}

}  // namespace

Place place_of_gpu(const Region& region) {
  const auto gpu = static_cast<std::size_t>(region.on_gpu->gpu());
  return gpu < model().gpus.size() ? model().gpus[gpu] : device_of(region.pd->context).spec.place;
}

extern "C" {

ibv_fork_status ibv_is_fork_initialized() {
  return IBV_FORK_UNNEEDED;
}

ibv_device** ibv_get_device_list(int* num_devices) {
  const Locked nic;
  auto* list = new ibv_device*[nic->devices.size() + 1]();
  std::ranges::transform(nic->devices, list, [](Device& device) { return &device; });
  if (num_devices != nullptr) *num_devices = static_cast<int>(nic->devices.size());
  return list;
}

void ibv_free_device_list(ibv_device** list) {
  delete[] list;
}

ibv_context* ibv_open_device(ibv_device* device) {
  const Locked nic;
  if (const int number = nic->fault(Call::OpenDevice)) return refuse(number);
  Context& context = nic->contexts.emplace_back();
  context.device = device;
  context.queue.readable = make_event_descriptor();
  context.async_fd = context.queue.readable.get();
  context.ops.post_send = post_send;
  context.ops.post_recv = post_receive;
  context.ops.poll_cq = poll_completions;
  context.ops.req_notify_cq = request_notification;
  return &context;
}

int ibv_close_device(ibv_context* context) {
  const Locked nic;
  const auto belongs = [&](const auto& object) { return object.context == context; };
  if (std::ranges::any_of(nic->domains, belongs) || std::ranges::any_of(nic->channels, belongs) ||
      std::ranges::any_of(nic->completion_queues, belongs)) {
    return nic->violate("a device was closed before its objects", EBUSY);
  }
  erase_object(nic->contexts, context);
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  const Locked nic;
  const DeviceSpec& spec = device_of(context).spec;
  *device_attr = {.max_mr_size = spec.max_region,
                  .vendor_id = spec.vendor,
                  .max_qp_wr = spec.queue_depth,
                  .max_sge = spec.scatter_entries,
                  .max_sge_rd = spec.scatter_entries,
                  .max_cqe = 4194303,
                  .max_qp_rd_atom = spec.reads_served,
                  .max_qp_init_rd_atom = spec.reads_issued,
                  .phys_port_cnt = static_cast<std::uint8_t>(spec.ports.size())};
  return 0;
}

#undef ibv_query_port
int ibv_query_port(ibv_context* context, std::uint8_t port_num, _compat_ibv_port_attr* port_attr) {
  const Locked nic;
  const PortSpec* port = find_port(context, port_num);
  if (port == nullptr) return EINVAL;
  const ibv_port_attr attributes{
      .state = port->state,
      .active_mtu = port->mtu,
      .gid_tbl_len = kGidTableLength,
      .max_msg_sz = port->max_message,
      .pkey_tbl_len = 2,
      .lid = port->lid,
      .link_layer = port->link_layer,
      .flags = static_cast<std::uint8_t>(port->needs_global_route ? IBV_QPF_GRH_REQUIRED : 0)};
  std::memcpy(port_attr, &attributes, offsetof(ibv_port_attr, port_cap_flags2));
  return 0;
}

int _ibv_query_gid_ex(ibv_context* context, std::uint32_t port_num, std::uint32_t gid_index,
                      ibv_gid_entry* entry, std::uint32_t flags, std::size_t entry_size) {
  const Locked nic;
  const PortSpec* port = find_port(context, port_num);
  if (port == nullptr || gid_index >= kGidTableLength || flags != 0 || entry_size < sizeof *entry) {
    return EINVAL;
  }
  const auto found = port->gids.find(static_cast<int>(gid_index));
  if (found == port->gids.end()) return ENODATA;
  *entry = {.gid = std::bit_cast<ibv_gid>(found->second.gid),
            .gid_index = gid_index,
            .port_num = port_num,
            .gid_type = found->second.type};
  return 0;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  const Locked nic;
  return &nic->domains.emplace_back(ibv_pd{.context = context});
}

int ibv_dealloc_pd(ibv_pd* pd) {
  const Locked nic;
  const auto belongs = [&](const auto& entry) { return entry.second.pd == pd; };
  if (std::ranges::any_of(nic->regions, belongs) ||
      std::ranges::any_of(nic->queue_pairs, belongs)) {
    return nic->violate("a protection domain was freed before its objects", EBUSY);
  }
  erase_object(nic->domains, pd);
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, std::size_t length, std::uint64_t iova,
                         unsigned access) {
  const Locked nic;
  Region region{{.pd = pd, .addr = addr, .length = length}, iova, access};
  if (const int number = check_region(region, reinterpret_cast<std::uintptr_t>(addr)))
    return refuse(number);
  if (cuda::Control* gpus = cuda::control(); gpus != nullptr && gpus->is_device_pointer(addr)) {
    region.on_gpu = gpus->pin_with_peermem(addr, length);
    if (!region.on_gpu) return nullptr;
  }
  return add_region(std::move(region));
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, std::uint64_t offset, std::size_t length, std::uint64_t iova,
                          int fd, int access) {
  const Locked nic;
  cuda::Control* gpus = cuda::control();
  if (gpus == nullptr || !device_of(pd->context).spec.takes_dmabuf) return refuse(EOPNOTSUPP);
  Region region{{.pd = pd, .length = length}, iova, static_cast<unsigned>(access), true};
  if (const int number = check_region(region, offset)) return refuse(number);
  region.on_gpu = gpus->attach_dmabuf(fd, offset, length);
  return region.on_gpu ? add_region(std::move(region)) : nullptr;
}

int ibv_dereg_mr(ibv_mr* mr) {
  const Locked nic;
  const std::uint32_t handle = mr->handle;
  for (const auto& [number, pair] : nic->queue_pairs) {
    const bool in_use = std::ranges::any_of(pair.requests, [&](const Request& request) {
      return std::ranges::count(request.entries, handle, &ibv_sge::lkey) > 0;
    });
    if (in_use) nic->violate("local memory was deregistered under an unfinished request");
  }
  nic->regions.erase(handle);
  return 0;
}

}  // extern "C"
}  // namespace shardwire::test::nic
