#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardwire::verbs {

/// One entry of `TransportOptions::devices`.
struct PortRequest {
  std::string device;
  std::optional<std::uint8_t> port;  ///< None means every active one.
  std::optional<std::uint8_t> gid_index;
  std::uint8_t traffic_class = 0;
  std::uint8_t service_level = 0;
  std::uint16_t pkey_index = 0;
  /// For each peer. One alone cannot keep enough READs in flight for the fastest links.
  std::uint8_t queue_pairs = 2;
  /// Each try waits 4.096 us x 2^ack_timeout, so by default a silent peer gets about 4 seconds.
  std::uint8_t ack_timeout = 17;
  std::uint8_t retries = 6;

  bool operator==(const PortRequest&) const = default;
};

/// Reads NAME[:PORT[:GID_INDEX]] and the settings that follow it. Throws InvalidArgument.
PortRequest parse_port_request(std::string_view entry);

}  // namespace shardwire::verbs
