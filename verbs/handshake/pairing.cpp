#include "verbs/handshake/pairing.hpp"

#include <algorithm>
#include <functional>
#include <tuple>

namespace shardwire::verbs {

bool compatible(const PortAddress& left, const PortAddress& right) {
  return left.active && right.active && left.fabric == right.fabric &&
         (left.fabric != Fabric::RoceV2 || is_ipv4(left.gid) == is_ipv4(right.gid));
}

std::vector<PortPair> rank_pairs(std::span<const PortAddress> local,
                                 std::span<const PortAddress> remote) {
  std::vector<PortPair> pairs;
  for (std::size_t i = 0; i < local.size(); ++i) {
    for (std::size_t j = 0; j < remote.size(); ++j) {
      if (compatible(local[i], remote[j])) pairs.push_back({.local = i, .remote = j});
    }
  }
  // The hosts of a cluster are alike, so a rail joins ports of one name. An InfiniBand GID says
  // nothing of a port's place beyond its 64 bits of subnet.
  std::ranges::sort(pairs, std::greater(), [&](const PortPair& pair) {
    const PortAddress& from = local[pair.local];
    const PortAddress& to = remote[pair.remote];
    const int significant_bits = from.fabric == Fabric::InfiniBand ? 64 : 128;
    return std::tuple(
        from.name == to.name, std::min(common_prefix(from.gid, to.gid), significant_bits),
        pair.local == pair.remote, local.size() - pair.local, remote.size() - pair.remote);
  });
  if (pairs.size() > kMaxPairs) pairs.resize(kMaxPairs);
  return pairs;
}

std::vector<PortPair> disjoint_pairs(std::span<const PortPair> ranked) {
  std::vector<PortPair> kept;
  for (const PortPair& pair : ranked) {
    const auto shares_port = [&](const PortPair& other) {
      return other.local == pair.local || other.remote == pair.remote;
    };
    if (std::ranges::none_of(kept, shares_port)) kept.push_back(pair);
  }
  return kept;
}

}  // namespace shardwire::verbs
