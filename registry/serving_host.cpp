#include "registry/serving_host.hpp"

#include <algorithm>

#include "net/interfaces.hpp"
#include "net/open_ports.hpp"
#include "registry/etcd_settings.hpp"

namespace shardwire::registry {
namespace {

/// Where the registry at `address` listens, if it runs on this host and is reached from `local`.
std::vector<net::HostPort> listeners_of(const std::string& address, const std::string& local) {
  std::vector<net::HostPort> listeners;
  if (etcd::is_address(address)) {
    for (const net::HostPort& member : etcd::parse_address(address).endpoints) {
      std::ranges::move(net::listeners_on(member.port), std::back_inserter(listeners));
    }
    return listeners;
  }
  // The embedded one has a single socket, so any other on its port is another program's.
  listeners = net::listeners_on(net::HostPort::parse(address).port);
  const auto was_dialled = [&](const net::HostPort& listener) {
    return listener.is_loopback() || listener.host == local;
  };
  if (std::ranges::any_of(listeners, was_dialled)) return {};
  std::erase_if(listeners, [](const net::HostPort& listener) { return !listener.is_wildcard(); });
  return listeners;
}

}  // namespace

// The route to the registry tells, unless it stays inside this host while the registry serves more.
std::string serving_host(Directory& directory) {
  std::string local = directory.local_host();
  const std::vector<net::HostPort> listeners = listeners_of(directory.address(), local);
  if (listeners.empty() || !net::is_internal(local)) return local;
  for (const net::HostPort& listener : listeners) {
    if (!listener.is_wildcard()) {
      if (net::is_internal(listener.host)) continue;
      return listener.host;
    }
    std::vector<int> families = {AF_INET};
    if (listener.host == "::") {
      const bool by_ipv6 = local.find(':') != std::string::npos;
      families.insert(by_ipv6 ? families.begin() : families.end(), AF_INET6);
    }
    if (auto host = net::external_host(families)) return *std::move(host);
  }
  return local;
}

}  // namespace shardwire::registry
