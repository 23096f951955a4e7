#pragma once

#include <cstdint>
#include <optional>

#include "shardwire/error.hpp"

namespace shardwire::net {

/// Raise it with any change to what processes send each other or store in a registry.
inline constexpr std::uint16_t kProtocol = 3;

/// What a process says of itself in its greeting, and in etcd. All releases must read these four
/// bytes alike. 0.1 sends the 16-bit numbers 1 and 1, and refuses a first one above 1.
struct Release {
  std::uint16_t protocol = 0;
  std::uint8_t minor = 0;
  std::uint8_t major = 0;

  static Release ours();
  /// Unsupported, naming both releases, unless this one has our protocol.
  [[nodiscard]] std::optional<Error> refusal() const;
};

}  // namespace shardwire::net
