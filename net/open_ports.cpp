#include "net/open_ports.hpp"

#include <arpa/inet.h>
#include <netinet/tcp.h>

#include <array>
#include <fstream>
#include <sstream>

#include "core/fail.hpp"

namespace shardwire::net {
namespace {

/// The kernel prints an address as 32-bit words in its own byte order.
std::string host_from_words(int family, const std::string& digits) {
  std::array<std::uint32_t, 4> words{};
  for (std::size_t i = 0; i < digits.size() / 8; ++i) {
    words.at(i) = std::stoul(digits.substr(8 * i, 8), nullptr, 16);
  }
  std::array<char, INET6_ADDRSTRLEN> text{};
  ::inet_ntop(family, words.data(), text.data(), text.size());
  return text.data();
}

}  // namespace

std::vector<HostPort> listeners_on(std::uint16_t port) {
  std::vector<HostPort> listeners;
  for (const int family : {AF_INET, AF_INET6}) {
    errno = 0;
    std::ifstream table(family == AF_INET ? "/proc/net/tcp" : "/proc/net/tcp6");
    if (!table && is_out_of_files()) fail_system("list the open ports");
    std::string line;
    std::getline(table, line);  // The headings.
    while (std::getline(table, line)) {
      std::string slot;
      std::string local;
      std::string remote;
      int state = 0;
      std::istringstream(line) >> slot >> local >> remote >> std::hex >> state;
      // Listeners come first, and a busy host has a great many connections after them.
      if (state != TCP_LISTEN) break;
      if (!local.ends_with(fmt::format(":{:04X}", port))) continue;
      listeners.push_back({host_from_words(family, local.substr(0, local.find(':'))), port});
    }
  }
  return listeners;
}

}  // namespace shardwire::net
