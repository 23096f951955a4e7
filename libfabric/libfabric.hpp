#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transport/transport.hpp"

namespace shardwire::libfabric {

/// Whether this host has an EFA device, among `devices` if those name any. Loads nothing.
bool has_efa(const std::vector<std::string>& devices);

/// Loads libfabric, or throws Unsupported with the remedy. `devices` are as in TransportOptions.
/// Unless the user has `named` the transport, it takes only an EFA device that reads by itself.
std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& devices,
                                                     bool named);

/// For `doctor`: a line each on the library, its provider and GPU memory. Loads the library.
std::vector<std::string> describe_library(const std::vector<std::string>& devices);

}  // namespace shardwire::libfabric
