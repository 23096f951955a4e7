#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "tools/synthetic/plain_socket.hpp"

// The least that a TCP transfer can do: ask for a range of bytes, and get it.
namespace shardwire::tools::bench {

/// Serves ranges of `memory`, on a thread for each connection, until a stop is requested.
void serve_ranges(PlainListener& listener, const std::string& token,
                  std::span<const std::byte> memory);

void read_range(PlainSocket& socket, std::uint64_t offset, std::span<std::byte> destination);

}  // namespace shardwire::tools::bench
