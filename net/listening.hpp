#pragma once

#include "core/file_descriptor.hpp"
#include "net/address.hpp"

namespace shardwire::net {

/// Where to bind for `address`. Warns of a name that turns out to mean loopback, as a host's own
/// does in Debian's /etc/hosts.
SocketAddress resolve_for_listening(const HostPort& address);

/// Non-blocking, and ready to accept.
FileDescriptor open_listening_socket(const SocketAddress& address);

}  // namespace shardwire::net
