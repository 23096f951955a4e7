#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "core/process_bound.hpp"
#include "net/listener.hpp"
#include "registry/store.hpp"
#include "shardwire/registry.hpp"

namespace shardwire::registry {

/// Serves a Store. A connection's records go when the connection does.
class Server : Immovable {
 public:
  explicit Server(const RegistryOptions& options);
  ~Server();

  [[nodiscard]] const std::string& address() const { return address_; }
  void close();

 private:
  class ClientSession;
  struct Waiter {
    Store::Writer client;
    Transaction transaction;
    net::Responder responder;
    std::unique_ptr<net::Timer> timer;
  };

  void transact(Store::Writer client, Transaction transaction, const net::Responder& responder);
  void forget(Store::Writer client);
  void expire(std::uint64_t waiter);
  void wake(const Store::Keys& changed);
  void answer(const Transaction& transaction, bool committed, const net::Responder& responder);

  HomeProcess home_;
  net::Network network_;
  std::mutex mutex_;
  Store store_;
  std::uint64_t last_waiter_ = 0;
  std::map<std::uint64_t, Waiter> waiters_;
  std::shared_ptr<net::Listener> listener_;
  std::string address_;
};

}  // namespace shardwire::registry
