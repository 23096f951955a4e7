#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/transport.hpp"

namespace shardwire::ucx {

/// Loads libucp, or throws Unsupported with the remedy. It opens nothing until it is used.
/// `devices` are RDMA devices, as in TransportOptions.
std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& devices);

/// For `doctor`: a line each on the library, its settings and GPU memory. Loads the library.
std::vector<std::string> describe_library(const std::vector<std::string>& devices);

}  // namespace shardwire::ucx
