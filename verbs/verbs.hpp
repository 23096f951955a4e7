#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/transport.hpp"

namespace shardwire::verbs {

/// Loads libibverbs and opens `devices` (see TransportOptions). Throws Unsupported, with the reason
/// and the remedy, if this machine has no usable port; InvalidArgument for a malformed entry.
std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& devices);

/// For `doctor`: a line for each port, saying how it would be used or why it cannot be. Throws as
/// `make_transport` does if there is no library or no device.
std::vector<std::string> describe_ports(const std::vector<std::string>& devices);

/// For `doctor`: each port that can be used, as "mlx5_0:1". Throws as `describe_ports` does.
std::vector<std::string> usable_ports();

/// For `doctor`: how the devices would reach a GPU, such as "dmabuf, through mlx5_2". Throws
/// Unsupported, with the reason and the remedy, if its memory would be staged.
std::string describe_gpu_path(const std::vector<std::string>& devices, shardwire::Device gpu);

}  // namespace shardwire::verbs
