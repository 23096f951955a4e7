#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace shardwire::tools {

/// Reads and verifies over each of `transports`, with each RDMA port, kind of memory, GPU and
/// method, and prints a line for each. Returns how many failed.
std::size_t run_self_test(const std::vector<std::string>& transports,
                          const std::vector<std::string>& devices, bool json);

}  // namespace shardwire::tools
