#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "tests/registry/etcd_server.hpp"

namespace shardwire::test {

/// A registry in another process, so that its CPU time and memory are its own.
class Site : Immovable {
 public:
  explicit Site(const std::string& kind);

  [[nodiscard]] std::string address(const std::string& via) const {
    return etcd_ ? "etcd://" + via : via;
  }

  std::string endpoint;
  pid_t pid = 0;

 private:
  std::optional<EtcdCluster> etcd_;
};

double cpu_ms(pid_t pid);
double peak_mib(pid_t pid);

}  // namespace shardwire::test
