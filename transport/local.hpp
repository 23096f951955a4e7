#pragma once

#include <memory>

#include "net/rpc/connection.hpp"
#include "transport/region_table.hpp"

namespace shardwire::transport {

/// Reads from processes on this host: volume memory through a read-only mapping, and other memory
/// with process_vm_readv, or by having the owner pack it where that call is forbidden.
std::unique_ptr<Transport> make_local_transport(const net::Network& network,
                                                std::shared_ptr<const RegionTable> table);

/// The reading end. `answer` comes from the owner's `accept`.
std::shared_ptr<Channel> connect_local(const net::Network& network, const std::string& peer,
                                       const Bytes& answer, const Deadline& deadline);

}  // namespace shardwire::transport
