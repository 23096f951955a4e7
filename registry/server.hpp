#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <unordered_map>

#include "core/concurrency/process_bound.hpp"
#include "net/rpc/listener.hpp"
#include "net/wire_generated.h"
#include "registry/store.hpp"
#include "shardwire/registry.hpp"

namespace shardwire::registry {

/// Serves a Store. A writer's records go when its connection closes or falls silent.
class Server : public Activity {
 public:
  explicit Server(const RegistryOptions& options);
  ~Server();

  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] std::uint64_t id() const { return store_.epoch(); }
  [[nodiscard]] MetricList read_out();
  void close();

 private:
  class ClientSession;
  class UnsentReply;
  struct Writer {
    const ClientSession* session = nullptr;
    std::weak_ptr<net::Connection> connection;
    std::uint64_t first_attempt = 0;
    std::uint64_t attempt = 0;
    std::uint64_t silence_limit_ms = 0;  ///< 0 for a writer that sends no heartbeats.
    std::uint64_t silent_ms = 0;
    std::uint64_t bytes_received = 0;
  };
  struct Request {
    Store::Writer writer = 0;
    Transaction transaction;
    net::Responder responder;
    std::unique_ptr<net::Timer> timer;
  };

  /// A request that waits, by its writer and the wait's number.
  using Waiter = std::pair<Store::Writer, std::uint64_t>;

  void stop();
  void serve(ClientSession& session, const Bytes& body, const net::Responder& responder);
  bool admit(ClientSession& session, const wire::Presence& presence);
  void disconnect(const ClientSession& session);
  void forget(Store::Writer writer);
  void drop_requests(Store::Writer writer);
  void drop_silent_writers();
  void settle(Clock::duration delay);

  void transact_or_queue(Request request);
  void schedule_backlog();
  void serve_backlog();
  void transact(Request request);
  Request stop_waiting(Waiter waiter);
  void expire(Waiter waiter);
  void wake(const Store::Keys& changed);
  void answer(const Request& request, bool committed);

  HomeProcess home_;
  net::Network network_;
  Clock::time_point started_ = Clock::now();
  std::atomic<bool> closed_ = false;
  std::once_flag stopped_;

  std::mutex mutex_;
  Store store_;
  std::unordered_map<Store::Writer, Writer> writers_;
  std::unique_ptr<net::Timer> silence_timer_;  ///< Only while there are writers.
  std::unique_ptr<net::Timer> settling_;       ///< While it runs, requests are held.
  Clock::time_point settled_at_;
  std::vector<Request> held_;
  /// Requests with long replies, and what their writers sent after them.
  std::deque<Request> backlog_;
  // These two change within a connection's lock, and so without the mutex.
  std::atomic<std::size_t> unsent_bytes_ = 0;
  std::atomic<bool> backlog_scheduled_ = false;
  std::map<Waiter, Request> waiters_;
  /// By a range's key and whether it is a prefix. Thousands of waiters share a few ranges.
  std::map<std::pair<std::string, bool>, std::set<Waiter>> waiters_by_range_;

  CallMeter served_;
  std::uint64_t reply_bytes_ = 0;
  std::uint64_t silent_dropped_ = 0;

  std::shared_ptr<net::Listener> listener_;
  std::string address_;
};

}  // namespace shardwire::registry
