#include "net/address.hpp"

#include <netdb.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstring>
#include <fstream>
#include <memory>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "net/interfaces.hpp"

namespace shardwire::net {

HostPort HostPort::parse(std::string_view text) {
  text = trim(text);
  if (text.find("://") != std::string_view::npos) {
    fail(ErrorCode::Unsupported, "the address '{}' has a scheme; give HOST:PORT", text);
  }
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) {
    invalid("the address '{}' has no port; give HOST:PORT", text);
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    invalid("the IPv6 address in '{}' needs brackets, as in [::1]:7000", text);
  }
  if (host.empty()) invalid("the address '{}' has no host; give HOST:PORT", text);
  // The resolver would stop at a NUL, and so reach another host.
  const auto is_forbidden = [](unsigned char letter) {
    return letter <= ' ' || letter == '[' || letter == ']';
  };
  if (std::ranges::any_of(host, is_forbidden)) {
    invalid("a host cannot hold a space, a bracket or a control character, as in '{}'", text);
  }

  const auto port = to_number<std::uint16_t>(text.substr(colon + 1));
  if (!port) invalid("the port in '{}' is not a number from 0 to 65535", text);
  return {.host = std::string(host), .port = *port};
}

std::string HostPort::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

SocketAddress SocketAddress::abstract(std::string_view name) {
  sockaddr_un unix_address{.sun_family = AF_UNIX};
  if (name.size() >= sizeof unix_address.sun_path) invalid("a socket name is too long");
  name.copy(&unix_address.sun_path[1], name.size());
  SocketAddress address;
  std::memcpy(&address.storage, &unix_address, sizeof unix_address);
  address.length = offsetof(sockaddr_un, sun_path) + 1 + name.size();
  return address;
}

SocketAddress SocketAddress::of_socket(int socket) {
  SocketAddress address;
  if (::getsockname(socket, reinterpret_cast<sockaddr*>(&address.storage), &address.length) != 0) {
    fail_system("read a socket's address");
  }
  return address;
}

HostPort SocketAddress::numeric() const {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  const int status = ::getnameinfo(get(), length, host.data(), host.size(), port.data(),
                                   port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  if (status != 0) fail(ErrorCode::System, "cannot print an address: {}", ::gai_strerror(status));
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

std::vector<SocketAddress> resolve(const HostPort& address) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int status =
      ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &first);
  if (status != 0) {
    // Peers pass a link-local address on with the name of their own interface.
    const bool scoped = address.host.find('%') != std::string::npos;
    fail(ErrorCode::PeerLost, "cannot resolve the host '{}': {}{}", address.host,
         ::gai_strerror(status),
         scoped
             ? "; a link-local address works only if every host has that interface, so use another"
             : "");
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(first, ::freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    SocketAddress& resolved = addresses.emplace_back();
    std::memcpy(&resolved.storage, entry->ai_addr, entry->ai_addrlen);
    resolved.length = entry->ai_addrlen;
  }
  return addresses;
}

HostPort reachable(HostPort listening) {
  if (!listening.is_wildcard()) return listening;
  const bool ipv4_only = listening.host == "0.0.0.0";
  const auto host =
      external_host(ipv4_only ? std::vector{AF_INET} : std::vector{AF_INET6, AF_INET});
  return {host.value_or(ipv4_only ? "127.0.0.1" : "::1"), listening.port};
}

std::string host_name() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  if (::gethostname(name.data(), name.size() - 1) != 0) fail_system("read the host name");
  return name.data();
}

std::uint64_t host_identity() {
  std::ifstream file("/proc/sys/kernel/random/boot_id");
  if (!file && is_out_of_files()) fail_system("identify this host");
  std::string boot;
  if (!(file >> boot)) boot = host_name();
  struct stat network_namespace{};
  const bool known = ::stat("/proc/self/ns/net", &network_namespace) == 0;
  return mix_bytes(known ? network_namespace.st_ino : 0, boot);
}

}  // namespace shardwire::net
