#pragma once

#include <sys/types.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "registry/etcd/gateway.hpp"

namespace shardwire::test {

/// Real etcd processes on loopback. They are killed with this object, or with this process.
class EtcdCluster : Immovable {
 public:
  /// With `tls`, it demands the client certificate that lies in `folder()`.
  explicit EtcdCluster(std::size_t members = 1, bool tls = false);
  ~EtcdCluster();

  [[nodiscard]] std::size_t size() const { return members_.size(); }
  [[nodiscard]] std::string endpoint(std::size_t member = 0) const;
  /// With all endpoints, and the prefix /job.
  [[nodiscard]] std::string address() const;
  /// Holds ca.pem, client.pem and client.key.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] pid_t pid(std::size_t member = 0) const { return members_.at(member).pid; }

  void kill(std::size_t member = 0);
  void erase_data(std::size_t member = 0) const;
  /// Returns once the member serves.
  void start(std::size_t member = 0);

  /// The v3 API, as any other user of this etcd has it.
  [[nodiscard]] std::unique_ptr<registry::etcd::Gateway> gateway(std::size_t member = 0) const;
  /// Turns logins on, with one user who may use the prefix /job.
  void require_login(const std::string& user, const std::string& password) const;

 private:
  struct Member {
    std::string client;
    std::string peer;
    pid_t pid = 0;
  };

  void make_certificates() const;
  void launch(std::size_t member);
  void await(std::size_t member) const;
  [[nodiscard]] registry::etcd::Target route(std::size_t member) const;

  std::filesystem::path folder_;
  bool tls_;
  std::vector<Member> members_;
  mutable registry::etcd::Poller poller_;
};

}  // namespace shardwire::test
