#pragma once

#include <compare>
#include <cstddef>
#include <span>
#include <vector>

#include "verbs/devices/address.hpp"

namespace shardwire::verbs {

/// The most pairs of ports that are tried with one peer.
inline constexpr std::size_t kMaxPairs = 256;

/// A local and a remote port, by their places in each side's list.
struct PortPair {
  std::size_t local = 0;
  std::size_t remote = 0;

  auto operator<=>(const PortPair&) const = default;
};

/// Whether both are active and speak the same protocol. Only a READ shows that there is a path.
bool compatible(const PortAddress& left, const PortAddress& right);

/// The compatible pairs, those most likely to be on one rail first.
std::vector<PortPair> rank_pairs(std::span<const PortAddress> local,
                                 std::span<const PortAddress> remote);

/// Keeps each pair that shares no port with one kept before it.
std::vector<PortPair> disjoint_pairs(std::span<const PortPair> ranked);

}  // namespace shardwire::verbs
