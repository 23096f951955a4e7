#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace shardwire::ucx {

/// The RDMA ports of this host, as NAME:PORT.
std::vector<std::string> rdma_ports();
/// Those of `ports` that `devices` (see TransportOptions) names; if it is empty, those that
/// `net_devices`, the user's UCX_NET_DEVICES, allows. Throws Unsupported for an unknown device.
std::vector<std::string> choose_ports(std::vector<std::string> ports,
                                      const std::vector<std::string>& devices,
                                      std::string_view net_devices);

/// `tls`, the user's UCX_TLS, without the UCX transports by which a peer reaches memory even after
/// the owner has shut it out. Throws Unsupported if that leaves none.
std::string revocable_transports(std::string_view tls);

}  // namespace shardwire::ucx
