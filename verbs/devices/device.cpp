#include "verbs/devices/device.hpp"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "core/fail.hpp"
#include "verbs/devices/locked_memory.hpp"

namespace shardwire::verbs {
namespace {

// An address vector has 8 bits for the GID's index.
constexpr int kUsableGids = 256;

void make_nonblocking(int fd) {
  const int flags = ::fcntl(fd, F_GETFL);
  if (flags < 0 || ::fcntl(fd, F_SETFL, flags | O_NONBLOCK) != 0) {
    fail_system("set up an RDMA event queue");
  }
}

Fabric fabric_of(const ibv_port_attr& port, const ibv_gid_entry& entry) {
  if (port.link_layer != IBV_LINK_LAYER_ETHERNET) return Fabric::InfiniBand;
  return entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? Fabric::RoceV2 : Fabric::RoceV1;
}

}  // namespace

std::string device_name(const ibv_device& device) {
  return static_cast<const char*>(device.name);
}

Device::Device(ibv_device* device)
    : name_(device_name(*device)),
      context_(own(driver().open_device(device), "open a context")),
      domain_(own(driver().alloc_pd(context()), "allocate a protection domain")),
      completion_events_(own(driver().create_comp_channel(context()), "create an event channel")),
      idle_completions_(
          own(driver().create_cq(context(), 1, nullptr, nullptr, 0), "create a completion queue")),
      sink_(own(driver().reg_mr_iova(domain(), sink_page_->data(), 1, 0, IBV_ACCESS_LOCAL_WRITE),
                "register a page")) {
  if (const int number = driver().query_device(context(), &limits_); number != 0) {
    fail_system(fmt::format("query {}", name_), number);
  }
  make_nonblocking(context_->async_fd);
  make_nonblocking(completion_events_->fd);
}

ibv_sge Device::sink() const {
  return {.addr = 0, .length = 1, .lkey = sink_->lkey};
}

ibv_port_attr Device::query_port(std::uint8_t number) const {
  ibv_port_attr port{};
  if (driver().query_port(context(), number, &port) != 0) port.state = IBV_PORT_DOWN;
  return port;
}

PortFacts Device::inspect_port(std::uint8_t number) const {
  PortFacts facts{
      .transport = context_->device->transport_type, .device = limits_, .port = query_port(number)};
  for (int index = 0; index < std::min(facts.port.gid_tbl_len, kUsableGids); ++index) {
    ibv_gid_entry entry{};
    if (driver().query_gid(context(), number, index, &entry, 0, sizeof entry) != 0) continue;
    facts.gids.push_back({.index = static_cast<std::uint8_t>(index),
                          .fabric = fabric_of(facts.port, entry),
                          .gid = std::bit_cast<Gid>(entry.gid)});
  }
  return facts;
}

void Device::fail_to(std::string_view action) const {
  const int number = errno;
  const std::string attempt = fmt::format("{} on {}", action, name_);
  if (number == EACCES || number == ENOENT) {
    fail(ErrorCode::System, "cannot {}: {}; give this process access to /dev/infiniband", attempt,
         errno_text(number));
  }
  fail_pinning(attempt, number, kQueueBytes);
}

}  // namespace shardwire::verbs
