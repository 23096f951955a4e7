#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/load_environment.hpp"
#include "libfabric/objects/library.hpp"

namespace shardwire::libfabric {

/// The libfabric providers that shardwire drives, in order of preference.
enum class Provider : std::uint8_t { Efa, Verbs, Tcp };

/// To be held during each query of the provider, and while its domains and endpoints open.
[[nodiscard]] std::optional<LoadEnvironment> settings_for(Provider provider);

struct ProviderChoice {
  Provider provider;
  /// One for each NIC, by name. None for tcp, whose place depends on the peer.
  std::vector<Info> nics;
};

/// The first provider that FI_PROVIDER allows and that has a NIC, or all of `devices` if those name
/// any. Throws Unsupported if there is none.
ProviderChoice choose_provider(const std::vector<std::string>& devices, bool only_efa);

/// The tcp provider, bound to the numeric address `host`.
Info tcp_at(const std::string& host);

/// Of the RDMA device, or else of the network interface.
std::string nic_name(const fi_info& info);

}  // namespace shardwire::libfabric
