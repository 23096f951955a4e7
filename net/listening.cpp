#include "net/listening.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "net/socket.hpp"

namespace shardwire::net {
namespace {

std::string first_label(const std::string& name) {
  return lowercase(name.substr(0, name.find('.')));
}

}  // namespace

SocketAddress resolve_for_listening(const HostPort& address) {
  const std::vector<SocketAddress> resolved = resolve(address);
  const HostPort numeric = resolved.front().numeric();
  const bool meant = address.is_loopback() || address.host.find(':') != std::string::npos ||
                     lowercase(address.host).find("localhost") != std::string::npos;
  if (!numeric.is_loopback() || meant) return resolved.front();
  // Debian keeps 127.0.1.1 for the names of the host itself.
  if (first_label(address.host) == first_label(host_name()) || numeric.host == "127.0.1.1") {
    const bool has_ipv4 = std::ranges::any_of(
        resolved, [](const SocketAddress& each) { return each.storage.ss_family == AF_INET; });
    return resolve({has_ipv4 ? "0.0.0.0" : "::", address.port}).front();
  }
  static OnceLog once;
  once.log(
      address.host, LogLevel::Warning,
      fmt::format("'{}' resolves to {} here, so no other host can connect; for them, listen on "
                  "0.0.0.0:{}",
                  address.host, numeric.host, address.port));
  return resolved.front();
}

FileDescriptor open_listening_socket(const SocketAddress& address) {
  FileDescriptor socket = open_socket(address);
  const int on = 1;
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket.get(), address.get(), address.length) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    fail_system("listen");
  }
  return socket;
}

}  // namespace shardwire::net
