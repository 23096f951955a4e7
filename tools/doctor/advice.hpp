#pragma once

#include <string>
#include <vector>

#include "tools/doctor/host_map.hpp"

namespace shardwire::tools {

/// A cause of slow RDMA that this host has, or one that could not be checked.
struct Advice {
  std::string cause;  ///< A fixed name, such as "acs".
  bool checked = true;
  std::string problem;
  std::vector<std::string> where;  ///< The devices or ports that it concerns.
  std::string remedy;
};

/// Empty on a host with no RDMA device.
std::vector<Advice> advise(const HostMap& host);

}  // namespace shardwire::tools
