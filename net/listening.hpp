#pragma once

#include "core/file_descriptor.hpp"
#include "net/address.hpp"

namespace shardwire::net {

/// Where to bind for `address`. This host's own name stands for every interface where it resolves
/// to loopback, as in Debian's /etc/hosts: other hosts know it by another address.
SocketAddress resolve_for_listening(const HostPort& address);

/// Non-blocking, and ready to accept.
FileDescriptor open_listening_socket(const SocketAddress& address);

}  // namespace shardwire::net
