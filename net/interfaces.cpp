#include "net/interfaces.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <set>
#include <tuple>

#include "core/fail.hpp"
#include "core/file_descriptor.hpp"
#include "core/log.hpp"
#include "net/address.hpp"
#include "net/links.hpp"

namespace shardwire::net {
namespace {

struct OwnAddress {
  std::string host;
  int family = AF_UNSPEC;
  unsigned link = 0;
  bool has_neighbours = false;  ///< It lies in a subnet that other hosts can share.
  bool is_default = false;      ///< What takes the default route is sent from it.
  bool is_internal = false;
};

SocketAddress copy_address(const sockaddr& source) {
  SocketAddress address;
  address.length = source.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&address.storage, &source, address.length);
  return address;
}

/// Empty with no default route. Connecting a datagram socket finds the route and sends nothing.
std::string default_source(int family) {
  // Reserved addresses that no network uses, and so no other route covers.
  const SocketAddress nowhere =
      resolve({family == AF_INET ? "192.0.0.8" : "2001:db8:ffff:ffff::1", 9}).front();
  const FileDescriptor probe(::socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe && is_out_of_files()) fail_system("find the default route");
  if (!probe || ::connect(probe.get(), nowhere.get(), nowhere.length) != 0) return {};
  return SocketAddress::of_socket(probe.get()).numeric().host;
}

/// The bridges with no port towards another host: only veth pairs and taps, or none.
std::set<unsigned> bridges_without_uplink(const std::map<unsigned, Link>& links) {
  std::set<unsigned> bridges;
  for (const auto& [index, link] : links) {
    if (link.kind == "bridge") bridges.insert(index);
  }
  for (const auto& [index, link] : links) {
    if (link.kind != "veth" && link.kind != "tun" && link.kind != "dummy") {
      bridges.erase(link.master);
    }
  }
  return bridges;
}

bool has_subnet(const ifaddrs& entry) {
  if (entry.ifa_netmask == nullptr) return false;
  const std::string mask = copy_address(*entry.ifa_netmask).numeric().host;
  return mask != "255.255.255.255" && mask != "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff";
}

/// Visits each IPv4 and IPv6 address of this host, in the kernel's order.
void for_each_address(const std::function<void(const ifaddrs&, const HostPort&)>& visit) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_system("list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET || family == AF_INET6)
      visit(*entry, copy_address(*entry->ifa_addr).numeric());
  }
}

/// Those of running interfaces in the kernel's order, without loopback and link-local IPv6.
std::vector<OwnAddress> own_addresses() {
  std::map<unsigned, Link> links = list_links();
  const std::set<std::string> defaults = {default_source(AF_INET), default_source(AF_INET6)};
  std::set<unsigned> internal = bridges_without_uplink(links);

  std::vector<OwnAddress> addresses;
  for_each_address([&](const ifaddrs& entry, const HostPort& own) {
    if ((entry.ifa_flags & IFF_RUNNING) == 0) return;
    if (own.is_loopback() || own.host.starts_with("fe80:")) return;
    const unsigned link = ::if_nametoindex(entry.ifa_name);
    if (link == 0 && is_out_of_files()) fail_system("list the network interfaces");
    const bool wired = (entry.ifa_flags & IFF_LOOPBACK) == 0 && links[link].kind != "dummy";
    addresses.push_back(
        {.host = own.host,
         .family = entry.ifa_addr->sa_family,
         .link = link,
         .has_neighbours = wired && has_subnet(entry) && !own.host.starts_with("169.254."),
         .is_default = defaults.contains(own.host)});
    // In a container, the uplink is itself a veth.
    if (addresses.back().is_default) internal.erase(link);
  });
  for (OwnAddress& address : addresses) address.is_internal = internal.contains(address.link);
  return addresses;
}

std::set<std::string> hosts_of_own_name() {
  std::set<std::string> hosts;
  try {
    for (const SocketAddress& address : resolve({host_name()})) {
      hosts.insert(address.numeric().host);
    }
  } catch (const Error& error) {
    log(LogLevel::Debug, error.what());
  }
  return hosts;
}

}  // namespace

std::optional<std::string> external_host(const std::vector<int>& families) {
  std::vector<OwnAddress> addresses = own_addresses();
  std::erase_if(addresses, [&](const OwnAddress& address) {
    return std::ranges::find(families, address.family) == families.end();
  });
  if (addresses.empty()) return {};
  const std::set<std::string> named = hosts_of_own_name();
  const auto preference = [&](const OwnAddress& address) {
    const bool is_named = named.contains(address.host);
    const bool leads_out = is_named || address.is_default || address.has_neighbours;
    return std::tuple(leads_out && !address.is_internal, address.family == families.front(),
                      is_named, address.is_default, address.has_neighbours);
  };
  return std::ranges::max(addresses, {}, preference).host;
}

bool is_internal(const std::string& host) {
  return HostPort{host}.is_loopback() ||
         std::ranges::any_of(own_addresses(), [&](const OwnAddress& address) {
           return address.host == host && address.is_internal;
         });
}

std::string host_towards(const std::string& address) {
  for (const SocketAddress& peer : resolve(HostPort::parse(address))) {
    const FileDescriptor probe(::socket(peer.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (probe && ::connect(probe.get(), peer.get(), peer.length) == 0) {
      return SocketAddress::of_socket(probe.get()).numeric().host;
    }
  }
  fail(ErrorCode::PeerLost, "this host has no route to {}", address);
}

std::string interface_with(const std::string& host) {
  const bool loopback = HostPort{host}.is_loopback();
  std::string name;
  for_each_address([&](const ifaddrs& entry, const HostPort& own) {
    if (name.empty() && (loopback ? own.is_loopback() : own.host == host)) name = entry.ifa_name;
  });
  if (name.empty())
    fail(ErrorCode::Unsupported, "no network interface of this host has the address {}", host);
  return name.substr(0, name.find(':'));  // An IPv4 alias is listed as NAME:LABEL.
}

}  // namespace shardwire::net
