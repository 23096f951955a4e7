// Where an address vector leads.
#include <algorithm>
#include <bit>

#include "tests/verbs/double/model.hpp"

namespace shardwire::test::nic {
namespace {

bool same_subnet(const PortSpec& left, const PortSpec& right) {
  const Gid& gid = left.gids.at(0).gid;
  return std::equal(gid.begin(), gid.begin() + 8, right.gids.at(0).gid.begin());
}

bool arrives(const PortSpec& from, const ibv_ah_attr& route, const PortSpec& to) {
  if (to.state != IBV_PORT_ACTIVE || to.network != from.network ||
      to.link_layer != from.link_layer) {
    return false;
  }
  const bool gid_matches =
      route.is_global != 0 && std::ranges::any_of(to.gids, [&](const auto& at) {
        return at.second.gid == std::bit_cast<Gid>(route.grh.dgid) &&
               at.second.type == from.gids.at(route.grh.sgid_index).type;
      });
  if (from.link_layer == IBV_LINK_LAYER_ETHERNET) return gid_matches;
  const bool needs_gid = route.is_global != 0 || to.needs_global_route || !same_subnet(from, to);
  return route.dlid == to.lid && (gid_matches || !needs_gid);
}

}  // namespace

const PortSpec* destination(const Device& device, const ibv_ah_attr& route) {
  const PortSpec& from = device.spec.ports.at(route.port_num - 1);
  if (from.state != IBV_PORT_ACTIVE) return nullptr;
  for (const Device& other : model().devices) {
    for (const PortSpec& to : other.spec.ports) {
      if (!other.dead && arrives(from, route, to)) return &to;
    }
  }
  return nullptr;
}

int resolve_route(Locked& nic, const Device& device, const ibv_ah_attr& route) {
  if (route.port_num < 1 || route.port_num > device.spec.ports.size()) {
    return nic->violate("an address vector names no port");
  }
  const PortSpec& port = device.spec.ports[route.port_num - 1];
  const bool ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
  if (route.is_global == 0 && (ethernet || port.needs_global_route)) {
    return nic->violate("the port needs a global route");
  }
  if (route.is_global != 0 &&
      (!port.gids.contains(route.grh.sgid_index) || route.grh.hop_limit < 2)) {
    return nic->violate("a global route has no source GID, or cannot pass a router");
  }
  if (!ethernet) return route.dlid != 0 ? 0 : nic->violate("InfiniBand needs a LID");

  const auto timeout = nic->behaviour.route_timeout;
  if (timeout.count() == 0 || destination(device, route) != nullptr) return 0;
  ++nic->census.failed_lookups;
  nic->census.most_route_lookups = std::max(nic->census.most_route_lookups, ++nic->route_lookups);
  nic->changed.wait_for(nic.lock, timeout, [] { return false; });
  --nic->route_lookups;
  return ETIMEDOUT;
}

extern "C" {

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  Locked nic;
  if (const int number = resolve_route(nic, device_of(pd->context), *attr)) return refuse(number);
  return &nic->addresses.emplace_back(ibv_ah{.context = pd->context, .pd = pd});
}

int ibv_destroy_ah(ibv_ah* ah) {
  const Locked nic;
  erase_object(nic->addresses, ah);
  return 0;
}

}  // extern "C"
}  // namespace shardwire::test::nic
