#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "net/ids_generated.h"

namespace shardwire::datapath {

struct PeerAddress {
  VolumeId id{};
  std::string address;               ///< HOST:PORT, numeric.
  std::uint64_t host = 0;            ///< Its `host_identity`.
  std::string_view kind = "volume";  ///< What the user knows it as.

  /// For messages.
  [[nodiscard]] std::string label() const { return "the " + std::string(kind) + " at " + address; }
};

}  // namespace shardwire::datapath
