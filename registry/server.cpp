#include "registry/server.hpp"

#include <algorithm>
#include <utility>

#include "net/message.hpp"
#include "net/token.hpp"
#include "registry/codec.hpp"
#include "registry/ranges.hpp"

namespace shardwire {
namespace registry {

class Server::ClientSession final : public net::Session {
 public:
  explicit ClientSession(Server& server) : server_(server) {}
  ~ClientSession() override { server_.forget(this); }

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    if (verb != wire::Verb::Transact) refuse(verb);
    server_.transact(this, decode_transaction(body), responder);
  }

 private:
  Server& server_;
};

Server::Server(const RegistryOptions& options)
    : network_{std::make_shared<net::Reactor>(1), net::resolve_token(options.token)},
      listener_(net::Listener::start(
          network_, net::HostPort::parse(options.listen),
          [this](const auto&) { return std::make_shared<ClientSession>(*this); })),
      address_(net::reachable(listener_->address().numeric()).text()) {}

Server::~Server() {
  close();
}

void Server::close() {
  if (!home_.is_current()) return;
  // With the thread stopped first, no client sees the others' records vanish one by one.
  network_.reactor->stop();
  {
    const std::lock_guard lock(mutex_);
    waiters_.clear();
  }
  listener_->close();
}

void Server::transact(Store::Writer client, Transaction transaction,
                      const net::Responder& responder) {
  const std::lock_guard lock(mutex_);
  Store::Keys changed;
  const bool committed = store_.apply(transaction, client, changed);
  wake(changed);
  if (!committed || transaction.wait == Clock::duration::zero() || store_.has_news(transaction)) {
    answer(transaction, committed, responder);
    return;
  }
  const std::uint64_t id = ++last_waiter_;
  auto timer =
      std::make_unique<net::Timer>(*network_.reactor, transaction.wait, [this, id] { expire(id); });
  waiters_.emplace(id, Waiter{client, std::move(transaction), responder, std::move(timer)});
}

void Server::forget(Store::Writer client) {
  const std::lock_guard lock(mutex_);
  std::erase_if(waiters_, [&](const auto& waiter) { return waiter.second.client == client; });
  wake(store_.forget(client));
}

void Server::expire(std::uint64_t waiter) {
  const std::lock_guard lock(mutex_);
  if (const auto expired = waiters_.extract(waiter)) {
    answer(expired.mapped().transaction, true, expired.mapped().responder);
  }
}

void Server::wake(const Store::Keys& changed) {
  if (changed.empty()) return;
  const auto touched = [&](const Range& range) {
    const auto key = changed.lower_bound(range.key);
    return key != changed.end() && contains(range, *key);
  };
  std::erase_if(waiters_, [&](const auto& entry) {
    const Waiter& waiter = entry.second;
    if (std::ranges::none_of(waiter.transaction.reads, touched)) return false;
    answer(waiter.transaction, true, waiter.responder);
    return true;
  });
}

void Server::answer(const Transaction& transaction, bool committed,
                    const net::Responder& responder) {
  Result result = store_.read(transaction);
  result.committed = committed;
  responder.send({encode(result)});
}

}  // namespace registry

Registry::Registry(const RegistryOptions& options)
    : server_(make_process_bound<registry::Server>(options)) {}

std::string Registry::address() const {
  return server_->address();
}

void Registry::close() {
  server_->close();
}

}  // namespace shardwire
