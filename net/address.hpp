#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwire::net {

/// HOST:PORT, with an IPv6 host in brackets.
struct HostPort {
  std::string host;
  std::uint16_t port = 0;

  static HostPort parse(std::string_view text);
  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool is_wildcard() const { return host == "0.0.0.0" || host == "::"; }
  [[nodiscard]] bool is_loopback() const { return host.starts_with("127.") || host == "::1"; }
};

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof(sockaddr_storage);

  /// A Unix socket in the abstract namespace, which only this network namespace sees.
  static SocketAddress abstract(std::string_view name);
  static SocketAddress of_socket(int socket);

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  [[nodiscard]] HostPort numeric() const;
};

/// One or more addresses. Throws PeerLost for a name that does not resolve.
std::vector<SocketAddress> resolve(const HostPort& address);

/// `listening` as others can dial it. For a wildcard that is the `external_host`, or else loopback.
HostPort reachable(HostPort listening);

std::string host_name();

/// Equal for processes that can reach each other's abstract sockets.
std::uint64_t host_identity();

}  // namespace shardwire::net
