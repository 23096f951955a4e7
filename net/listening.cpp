#include "net/listening.hpp"

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "net/socket.hpp"

namespace shardwire::net {

SocketAddress resolve_for_listening(const HostPort& address) {
  const SocketAddress resolved = resolve(address).front();
  const HostPort numeric = resolved.numeric();
  const bool meant = address.is_loopback() || address.host.find(':') != std::string::npos ||
                     lowercase(address.host).find("localhost") != std::string::npos;
  if (numeric.is_loopback() && !meant) {
    log(LogLevel::Warning,
        fmt::format("'{}' resolves to {} here, so no other host can connect; for them, listen on "
                    "0.0.0.0:{}",
                    address.host, numeric.host, address.port));
  }
  return resolved;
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
