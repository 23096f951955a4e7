#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "net/connection.hpp"

namespace shardwire::net {

/// Accepts connections and keeps them until they end or it is destroyed.
class Listener : public std::enable_shared_from_this<Listener>, Immovable {
 public:
  static std::shared_ptr<Listener> start(const Network& network, const HostPort& address,
                                         SessionFactory sessions);
  static std::shared_ptr<Listener> start(const Network& network, const SocketAddress& address,
                                         SessionFactory sessions);

  Listener(Network network, FileDescriptor socket, SessionFactory sessions);
  ~Listener();

  [[nodiscard]] const SocketAddress& address() const { return address_; }
  [[nodiscard]] std::uint64_t accepted() const { return accepted_; }
  void close();

 private:
  std::function<void()> accept_handler();
  void accept_waiting();
  void forget(Connection* connection);

  Network network_;
  SessionFactory sessions_;
  SocketAddress address_;
  std::atomic<std::uint64_t> accepted_ = 0;

  std::mutex mutex_;
  std::unique_ptr<Watch> watch_;  ///< None once closed.
  std::unique_ptr<Timer> pause_;
  std::unordered_map<Connection*, std::shared_ptr<Connection>> connections_;
};

}  // namespace shardwire::net
