#pragma once

#include <optional>
#include <string>
#include <vector>

// Which of this host's addresses other hosts can reach, going by the kernel's links and routes.
namespace shardwire::net {

/// The likeliest of `families`, of which the first is preferred. None if there is only loopback.
std::optional<std::string> external_host(const std::vector<int>& families);

/// Whether `host` is on loopback, or on a bridge of only this host's containers and guests.
bool is_internal(const std::string& host);

/// The numeric address from which this host reaches HOST:PORT. Nothing is sent.
std::string host_towards(const std::string& address);

/// The network interface that has the numeric address `host`. Throws Unsupported if none has.
std::string interface_with(const std::string& host);

}  // namespace shardwire::net
