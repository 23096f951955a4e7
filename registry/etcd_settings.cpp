#include "registry/etcd_settings.hpp"

#include <cstdlib>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"

namespace shardwire::registry::etcd {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

bool is_address(std::string_view text) {
  return trim(text).starts_with("etcd://") || trim(text).starts_with("etcds://");
}

Address parse_address(std::string_view text) {
  text = trim(text);
  if (text.find_first_of("@?") != std::string_view::npos) {
    invalid(
        "an etcd address cannot hold '@' or '?'; give a login in SHARDWIRE_ETCD_USER and "
        "SHARDWIRE_ETCD_PASSWORD");
  }
  Address address{.tls = text.starts_with("etcds:")};
  text.remove_prefix(text.find("//") + 2);
  const std::size_t slash = std::min(text.find('/'), text.size());
  std::string_view prefix = text.substr(slash);
  while (prefix.ends_with('/')) prefix.remove_suffix(1);
  address.prefix = std::string(prefix.empty() ? "/shardwire" : prefix) + '/';
  for (const std::string_view endpoint : split(text.substr(0, slash), ",")) {
    address.endpoints.push_back(net::HostPort::parse(endpoint));
  }
  return address;
}

Credentials Credentials::from_environment() {
  Credentials credentials{variable("SHARDWIRE_ETCD_CACERT"), variable("SHARDWIRE_ETCD_CERT"),
                          variable("SHARDWIRE_ETCD_KEY"), variable("SHARDWIRE_ETCD_USER"),
                          variable("SHARDWIRE_ETCD_PASSWORD")};
  if (credentials.certificate_file.empty() != credentials.key_file.empty()) {
    invalid("set both SHARDWIRE_ETCD_CERT and SHARDWIRE_ETCD_KEY, or neither");
  }
  if (credentials.user.empty() != credentials.password.empty()) {
    invalid("set both SHARDWIRE_ETCD_USER and SHARDWIRE_ETCD_PASSWORD, or neither");
  }
  return credentials;
}

}  // namespace shardwire::registry::etcd
