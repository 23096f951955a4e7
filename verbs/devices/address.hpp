#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include <infiniband/verbs.h>

namespace shardwire::verbs {

using Gid = std::array<std::uint8_t, 16>;

/// The numbers are those of handshake/wire.fbs.
enum class Fabric : std::uint8_t { InfiniBand = 1, RoceV1 = 2, RoceV2 = 3 };

/// What a peer must know of a port to connect to it.
struct PortAddress {
  std::string name;          ///< As in "mlx5_0:1".
  std::uint32_t device = 0;  ///< Which of a region's key lists is valid on this port.
  bool active = true;
  Fabric fabric = Fabric::RoceV2;
  Gid gid{};
  std::uint16_t lid = 0;
  bool needs_global_route = false;
  ibv_mtu mtu = IBV_MTU_1024;
  std::uint32_t max_message = 0;
};

/// Whether the GID is ::ffff:a.b.c.d.
bool is_ipv4(const Gid& gid);
/// Whether it is in fe80::/10 or 169.254/16, which no router forwards.
bool is_link_local(const Gid& gid);
/// The number of leading bits that are equal.
int common_prefix(const Gid& left, const Gid& right);

std::string format_gid(const Gid& gid);
std::string_view to_string(Fabric fabric);
/// "mlx5_0:1 (RoCE v2, 10.0.0.7)".
std::string format_address(const PortAddress& address);

}  // namespace shardwire::verbs
