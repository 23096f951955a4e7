#pragma once

#include <cstdlib>
#include <optional>

#include <gtest/gtest.h>

#include "shardwire/registry.hpp"
#include "tests/registry/etcd_server.hpp"
#include "tests/registry/relay.hpp"

namespace shardwire::test {

/// Sets an environment variable for as long as it lives.
class Setting : Immovable {
 public:
  Setting(const char* name, const std::string& value) : name_(name) {
    ::setenv(name, value.c_str(), 1);
  }
  ~Setting() { ::unsetenv(name_); }

 private:
  const char* name_;
};

/// A registry of the kind that the parameter names: "embedded" or "etcd".
class OnEitherBackend : public ::testing::TestWithParam<std::string> {
 public:
  OnEitherBackend()
      : endpoint(on_etcd() ? etcd.emplace().endpoint() : embedded.emplace().address()) {}

  static bool on_etcd() { return GetParam() == "etcd"; }
  static std::string address_at(const std::string& endpoint) {
    return on_etcd() ? "etcd://" + endpoint + "/job" : endpoint;
  }
  [[nodiscard]] std::string address() const { return address_at(endpoint); }

  void stop() {
    embedded.reset();
    if (etcd) etcd->kill();
  }
  /// At the same address, and with nothing in it.
  void start_afresh() {
    if (etcd) {
      etcd->erase_data();
      etcd->start();
    } else {
      embedded.emplace(RegistryOptions{.listen = endpoint});
    }
  }

  std::optional<Registry> embedded;
  std::optional<EtcdCluster> etcd;
  std::string endpoint;
};

inline auto both_backends() {
  return ::testing::Values("embedded", "etcd");
}

inline std::string backend_name(const ::testing::TestParamInfo<std::string>& info) {
  return info.param;
}

}  // namespace shardwire::test
