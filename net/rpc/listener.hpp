#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/log.hpp"
#include "net/rpc/connection.hpp"

namespace shardwire::net {

struct ListenerLimits {
  /// Peers beyond this many get LimitExceeded for every request.
  std::size_t peers = 32'768;
  /// Connections that have yet to prove the token, and at most a quarter of `ulimit -n`. At this
  /// many, new ones wait in the kernel's backlog and those older than a second are closed.
  std::size_t unauthenticated = 1024;
};

/// Accepts connections and keeps them until they end or it is destroyed.
class Listener : public std::enable_shared_from_this<Listener>, Immovable {
 public:
  static std::shared_ptr<Listener> start(const Network& network, const HostPort& address,
                                         SessionFactory sessions);
  static std::shared_ptr<Listener> start(const Network& network, const SocketAddress& address,
                                         SessionFactory sessions, ListenerLimits limits = {});

  Listener(Network network, FileDescriptor socket, SessionFactory sessions, ListenerLimits limits);
  ~Listener();

  [[nodiscard]] const SocketAddress& address() const { return address_; }
  [[nodiscard]] std::uint64_t accepted() const { return accepted_; }
  void close();

 private:
  std::function<void()> accept_handler();
  void accept_waiting();
  bool turn_away_next();                                                  ///< With the mutex held.
  std::vector<std::shared_ptr<Connection>> slow_to_authenticate() const;  ///< With the mutex held.
  std::shared_ptr<Session> admit(const std::shared_ptr<Connection>& connection);
  void forget(Connection* connection);

  Network network_;
  SessionFactory sessions_;
  ListenerLimits limits_;
  SocketAddress address_;
  OnceLog warnings_;
  std::atomic<std::uint64_t> accepted_ = 0;

  std::mutex mutex_;
  std::unique_ptr<Watch> watch_;  ///< None once closed.
  FileDescriptor spare_;          ///< Makes room to tell a peer that no other is left.
  std::unique_ptr<Timer> pause_;
  std::unordered_map<Connection*, std::shared_ptr<Connection>> connections_;
  Clock::duration paused_{};  ///< The sum of all pauses, as they were asked for.
  std::unordered_map<Connection*, Clock::duration> unauthenticated_;  ///< `paused_` at its start.
};

}  // namespace shardwire::net
