#pragma once

#include <map>
#include <string>

namespace shardwire::net {

/// A network interface, as `ip -details link` shows it.
struct Link {
  std::string kind;     ///< Such as "bridge" or "veth". Empty for hardware and loopback.
  unsigned master = 0;  ///< The index of the bridge or bond that it is a port of.
};

/// By index.
std::map<unsigned, Link> list_links();

}  // namespace shardwire::net
