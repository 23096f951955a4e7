#pragma once

#include <memory>
#include <string>

#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"
#include "registry/etcd_settings.hpp"

struct ssl_ctx_st;

namespace shardwire::registry::etcd {

/// The one place where a thread blocks, so that others can wake it or cut its waits short.
class Poller : Immovable {
 public:
  Poller();
  ~Poller();

  void wake() const;
  /// No wait lasts beyond `time`.
  void end_by(Clock::time_point time);
  /// Returns true after one event on a connection or one `wake`, and false once the time is up.
  bool wait(Clock::time_point until);

 private:
  friend class Http;
  struct Loop;
  std::unique_ptr<Loop> loop_;
};

using TlsContext = std::shared_ptr<ssl_ctx_st>;
/// Trusts the given authority, or else the system's.
TlsContext make_tls_context(const Credentials& credentials);

struct Target {
  net::HostPort endpoint;
  TlsContext tls;             ///< None for plain HTTP.
  Clock::duration timeout{};  ///< For each step: connecting, and each piece sent or received.
  Poller* poller = nullptr;
};

/// A blocking HTTP/1.1 connection. It throws PeerLost, or AuthFailed if a certificate is refused.
class Http : Immovable {
 public:
  struct Response {
    unsigned status = 0;
    std::string body;
  };

  explicit Http(const Target& target);
  ~Http();

  /// `headers` are whole lines. With `streamed`, this returns after the body's first line.
  Response post(std::string_view path, std::string_view headers, std::string_view body,
                bool streamed = false);
  /// Whether the Poller has seen anything come after a streamed response, the end included.
  [[nodiscard]] bool has_more() const;
  [[nodiscard]] int socket() const;

 private:
  class Stream;
  std::shared_ptr<Stream> stream_;
  std::string host_;
};

}  // namespace shardwire::registry::etcd
