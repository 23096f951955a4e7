#pragma once

#include <memory>

#include "net/rpc/connection.hpp"
#include "transport/region_table.hpp"

namespace shardwire::transport {

/// Reads over further connections to the owner's one port. A request holds the strided copies
/// themselves, and the reply their contiguous runs back to back.
std::unique_ptr<Transport> make_tcp_transport(const net::Network& network);

/// The owner's half: the reply to a ReadCopies request.
std::shared_ptr<net::Payload> serve_copies(const Bytes& request, const RegionTable& table);

}  // namespace shardwire::transport
