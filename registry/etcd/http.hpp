#pragma once

#include <poll.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/file_descriptor.hpp"
#include "registry/etcd_settings.hpp"

struct ssl_ctx_st;

namespace shardwire::registry::etcd {

/// The one place where a thread blocks, so that others can wake it or cut its waits short.
class Poller : Immovable {
 public:
  Poller();

  void wake() const;
  /// No wait lasts beyond `time`.
  void end_by(Clock::time_point time);
  /// Returns when a socket is ready, at `until`, or on `wake`.
  void poll(std::vector<pollfd>& sockets, Clock::time_point until) const;
  /// Returns whether the socket became ready by `until`.
  [[nodiscard]] bool await(int socket, short events, Clock::time_point until) const;

 private:
  FileDescriptor event_;
  std::atomic<Clock::time_point> end_ = Clock::time_point::max();
};

using TlsContext = std::shared_ptr<ssl_ctx_st>;
/// Trusts the given authority, or else the system's.
TlsContext make_tls_context(const Credentials& credentials);

struct Target {
  net::HostPort endpoint;
  TlsContext tls;              ///< None for plain HTTP.
  Clock::duration patience{};  ///< For each step: connecting, and each piece sent or received.
  const Poller* poller = nullptr;
};

/// A blocking HTTP/1.1 connection. It throws PeerLost, or AuthFailed if a certificate is refused.
class Http : Immovable {
 public:
  struct Response {
    unsigned status = 0;
    std::string body;
  };

  explicit Http(const Target& route);
  ~Http();

  /// `headers` are whole lines. With `streamed`, this returns after the body's first line.
  Response post(std::string_view path, std::string_view headers, std::string_view body,
                bool streamed = false);
  /// Whether anything has come since the last response, the connection's end included.
  bool has_more();
  [[nodiscard]] int socket() const;

 private:
  class Stream;
  std::unique_ptr<Stream> stream_;
  std::string host_;
  std::string unparsed_;
  bool more_ = false;
};

}  // namespace shardwire::registry::etcd
