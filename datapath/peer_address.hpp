#pragma once

#include <cstdint>
#include <string>

namespace shardwire::datapath {

struct PeerAddress {
  std::uint64_t id = 0;    ///< New for each endpoint, even on the same port.
  std::string address;     ///< HOST:PORT, numeric.
  std::uint64_t host = 0;  ///< Its `host_identity`.
};

}  // namespace shardwire::datapath
