#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "net/address.hpp"

namespace shardwire::registry::etcd {

struct Address {
  std::vector<net::HostPort> endpoints;
  std::string prefix;  ///< Starts and ends with '/'.
  bool tls = false;
};

bool is_address(std::string_view text);
/// etcd://HOST:PORT[,HOST:PORT][/PREFIX], or etcds:// for TLS.
Address parse_address(std::string_view text);

/// From SHARDWIRE_ETCD_*. Addresses end up in logs and process lists, so they hold none of this.
struct Credentials {
  std::string authority_file;
  std::string certificate_file;
  std::string key_file;
  std::string user;
  std::string password;

  static Credentials from_environment();
};

}  // namespace shardwire::registry::etcd
