#include "verbs/devices/address.hpp"

#include <arpa/inet.h>

#include <bit>

#include <fmt/core.h>

namespace shardwire::verbs {

bool is_ipv4(const Gid& gid) {
  constexpr Gid kMapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return common_prefix(gid, kMapped) >= 96;
}

bool is_link_local(const Gid& gid) {
  if (is_ipv4(gid)) return gid[12] == 169 && gid[13] == 254;
  return common_prefix(gid, {0xfe, 0x80}) >= 10;
}

int common_prefix(const Gid& left, const Gid& right) {
  int bits = 0;
  for (std::size_t i = 0; i < left.size(); ++i) {
    bits += std::countl_zero(static_cast<std::uint8_t>(left[i] ^ right[i]));
    if (left[i] != right[i]) break;
  }
  return bits;
}

std::string format_gid(const Gid& gid) {
  if (is_ipv4(gid)) return fmt::format("{}.{}.{}.{}", gid[12], gid[13], gid[14], gid[15]);
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
  return text.data();
}

std::string_view to_string(Fabric fabric) {
  switch (fabric) {
    case Fabric::InfiniBand:
      return "InfiniBand";
    case Fabric::RoceV1:
      return "RoCE v1";
    case Fabric::RoceV2:
      break;
  }
  return "RoCE v2";
}

std::string format_address(const PortAddress& address) {
  const std::string place = address.fabric == Fabric::InfiniBand
                                ? fmt::format("LID {}", address.lid)
                                : format_gid(address.gid);
  return fmt::format("{} ({}, {})", address.name, to_string(address.fabric),
                     address.active ? place : "down");
}

}  // namespace shardwire::verbs
