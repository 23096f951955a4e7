#include "registry/server.hpp"

#include <algorithm>
#include <utility>

#include "core/random.hpp"
#include "core/text.hpp"
#include "net/auth/token.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"
#include "registry/codec.hpp"

namespace shardwire {
namespace registry {
namespace {

constexpr std::chrono::milliseconds kSilenceCheckPeriod{1000};

// A registry on a chosen port may be taking another's place. Until the writers have announced their
// records again, an answer would call keys missing that are not. So it holds requests back for a
// while, which is called settling.
constexpr std::chrono::milliseconds kSettlingAtStart{500};
constexpr std::chrono::seconds kSettlingAfterReconnect{1};
constexpr std::chrono::seconds kLongestSettling{5};

// After a restart every worker asks for every manifest at once. Long replies are therefore made one
// at a time, with other requests in between, and only while there is room for them.
constexpr std::size_t kLongestShortReply = 64 << 10;
constexpr std::size_t kMostUnsentBytes = 256 << 20;

}  // namespace

class Server::ClientSession final : public net::Session {
 public:
  ClientSession(Server& server, std::weak_ptr<net::Connection> peer)
      : connection(std::move(peer)), server_(server) {}
  ~ClientSession() override { server_.disconnect(*this); }

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    if (verb != wire::Verb::Transact) refuse(verb);
    server_.served_.measure([&] { server_.serve(*this, body, responder); });
  }

  std::weak_ptr<net::Connection> connection;
  Store::Writer writer = 0;

 private:
  Server& server_;
};

/// An empty payload that counts a long reply as unsent until the connection has sent or dropped it.
class Server::UnsentReply final : public net::Payload {
 public:
  UnsentReply(Server& server, std::size_t bytes) : server_(server), bytes_(bytes) {
    server_.unsent_bytes_ += bytes_;
  }
  ~UnsentReply() override {
    server_.unsent_bytes_ -= bytes_;
    server_.schedule_backlog();
  }

  [[nodiscard]] std::int64_t size() const override { return 0; }
  ssize_t pump(int /*socket*/) override { return 0; }

 private:
  Server& server_;
  std::size_t bytes_;
};

Server::Server(const RegistryOptions& options)
    : network_{std::make_shared<net::Reactor>(1), net::resolve_token(options.token)} {
  const auto listen = net::HostPort::parse(options.listen);
  const std::lock_guard lock(mutex_);
  listener_ = net::Listener::start(network_, listen, [this](const auto& connection) {
    return std::make_shared<ClientSession>(*this, connection);
  });
  address_ = net::reachable(listener_->address().numeric()).text();
  if (listen.port != 0) settle(kSettlingAtStart);
}

Server::~Server() {
  close();
}

void Server::close() {
  if (home_.is_current()) std::call_once(stopped_, &Server::stop, this);
}

void Server::stop() {
  closed_ = true;
  // With the thread stopped first, no client sees the others' records vanish one by one.
  network_.reactor->stop();
  {
    const std::lock_guard lock(mutex_);
    waiters_.clear();
    waiters_by_range_.clear();
    held_.clear();
    backlog_.clear();
  }
  listener_->close();
}

MetricList Server::read_out() {
  MetricList list;
  const std::lock_guard lock(mutex_);
  list.counter("connections_accepted", "Connections that peers have made.", listener_->accepted());
  list.gauge("records", "Records in the registry.", store_.size());
  list.counter("records_visited", "Records that reads have looked at.", store_.records_visited());
  list.counter("reply_bytes", "Bytes in the registry's replies.", reply_bytes_);
  list.gauge("sessions", "Volumes and clients that are connected.", writers_.size());
  list.counter("silent_sessions", "Sessions ended for their silence.", silent_dropped_);
  list.gauge("waiting_requests", "Requests that wait for a change, or for the start to settle.",
             waiters_.size() + held_.size() + backlog_.size());
  list.calls("serve", served_);
  return list;
}

void Server::serve(ClientSession& session, const Bytes& body, const net::Responder& responder) {
  const auto& message = net::verified<wire::Transaction>(body);
  Transaction transaction = decode(message);
  const std::lock_guard lock(mutex_);
  const wire::Presence* presence = message.presence();
  if (session.writer == 0 && presence != nullptr) {
    const bool resumed = admit(session, *presence);
    responder.send({encode(store_.read(Transaction{}), resumed)});
    return;
  }
  if (session.writer == 0) {
    session.writer = random_id();
    writers_[session.writer].session = &session;
  }
  const auto writer = writers_.find(session.writer);
  if (writer == writers_.end() || writer->second.session != &session) {
    fail(ErrorCode::PeerLost, "this session has ended");
  }
  if (presence != nullptr && presence->leaving()) forget(session.writer);
  Request request{session.writer, std::move(transaction), responder};
  if (request.transaction.urgent) {
    transact(std::move(request));
  } else if (settling_) {
    held_.push_back(std::move(request));
  } else {
    transact_or_queue(std::move(request));
  }
}

/// Returns whether the writer still had a session, which this connection then takes over.
bool Server::admit(ClientSession& session, const wire::Presence& presence) {
  if (presence.writer() == 0) invalid("a writer needs a number");
  const auto [entry, added] = writers_.try_emplace(presence.writer());
  if (!added && presence.attempt() <= entry->second.attempt) {
    fail(ErrorCode::PeerLost, "a later connection has replaced this one");
  }
  session.writer = presence.writer();
  const std::uint64_t first = added ? presence.attempt() : entry->second.first_attempt;
  entry->second = {&session, session.connection, first, presence.attempt(),
                   presence.silence_limit_ms()};
  if (const auto connection = session.connection.lock()) {
    net::tolerate_silence(connection->socket(),
                          std::chrono::milliseconds(presence.silence_limit_ms()));
  }
  if (!added) drop_requests(session.writer);
  if (presence.welcomed() != 0 && settling_) settle(kSettlingAfterReconnect);
  if (!silence_timer_) {
    silence_timer_ = std::make_unique<net::Timer>(*network_.reactor, kSilenceCheckPeriod,
                                                  [this] { drop_silent_writers(); });
  }
  // The answer that opened the session may never have arrived.
  return first <= presence.welcomed();
}

void Server::disconnect(const ClientSession& session) {
  const std::lock_guard lock(mutex_);
  const auto writer = writers_.find(session.writer);
  if (writer != writers_.end() && writer->second.session == &session) forget(session.writer);
}

void Server::forget(Store::Writer writer) {
  writers_.erase(writer);
  drop_requests(writer);
  wake(store_.forget(writer));
}

void Server::drop_requests(Store::Writer writer) {
  const auto is_its = [&](const Request& request) { return request.writer == writer; };
  std::erase_if(held_, is_its);
  std::erase_if(backlog_, is_its);
  for (auto waiter = waiters_.lower_bound({writer, 0});
       waiter != waiters_.end() && waiter->first.first == writer;) {
    stop_waiting((waiter++)->first);
  }
}

/// Counts checks rather than time, so that a registry which was suspended keeps its writers.
void Server::drop_silent_writers() {
  std::vector<std::shared_ptr<net::Connection>> connections;
  std::vector<std::shared_ptr<net::Connection>> silent;
  std::unique_lock lock(mutex_);
  for (auto& [id, writer] : writers_) {
    const auto& connection = connections.emplace_back(writer.connection.lock());
    if (!connection || writer.silence_limit_ms == 0) continue;
    const std::uint64_t received = connection->bytes_received();
    const bool heard = std::exchange(writer.bytes_received, received) != received;
    writer.silent_ms = heard ? 0 : writer.silent_ms + kSilenceCheckPeriod.count();
    if (writer.silent_ms >= writer.silence_limit_ms) silent.push_back(connection);
  }
  silence_timer_ = writers_.empty()
                       ? nullptr
                       : std::make_unique<net::Timer>(*network_.reactor, kSilenceCheckPeriod,
                                                      [this] { drop_silent_writers(); });
  silent_dropped_ += silent.size();
  lock.unlock();
  for (const auto& connection : silent) connection->close();
}

void Server::settle(Clock::duration delay) {
  const auto now = Clock::now();
  settled_at_ = std::min(now + delay, started_ + kLongestSettling);
  settling_ = std::make_unique<net::Timer>(*network_.reactor, settled_at_ - now, [this] {
    const std::lock_guard lock(mutex_);
    if (Clock::now() < settled_at_) return;
    settling_.reset();
    for (Request& request : std::exchange(held_, {})) transact_or_queue(std::move(request));
  });
}

void Server::transact_or_queue(Request request) {
  if (std::ranges::find(backlog_, request.writer, &Request::writer) == backlog_.end() &&
      store_.bytes_to_read(request.transaction) <= kLongestShortReply) {
    transact(std::move(request));
    return;
  }
  backlog_.push_back(std::move(request));
  schedule_backlog();
}

void Server::schedule_backlog() {
  if (!closed_ && !backlog_scheduled_.exchange(true))
    network_.reactor->post([this] { serve_backlog(); });
}

void Server::serve_backlog() {
  backlog_scheduled_ = false;
  const std::lock_guard lock(mutex_);
  if (backlog_.empty() || unsent_bytes_ >= kMostUnsentBytes) return;
  Request request = std::move(backlog_.front());
  backlog_.pop_front();
  schedule_backlog();
  transact(std::move(request));
}

void Server::transact(Request request) {
  Transaction& transaction = request.transaction;
  if (const Waiter ended{request.writer, transaction.wait_id}; waiters_.contains(ended)) {
    answer(stop_waiting(ended), true);
  }
  Store::Keys changed;
  const bool committed = store_.apply(transaction, request.writer, changed);
  wake(changed);
  if (!committed || transaction.wait == Clock::duration::zero() ||
      store_.has_changes(transaction)) {
    answer(request, committed);
    return;
  }
  const Waiter id{request.writer, transaction.wait_id != 0 ? transaction.wait_id : random_id()};
  request.timer =
      std::make_unique<net::Timer>(*network_.reactor, transaction.wait, [this, id] { expire(id); });
  for (const Range& range : transaction.reads) {
    waiters_by_range_[{range.key, range.prefix}].insert(id);
  }
  waiters_.emplace(id, std::move(request));
}

Server::Request Server::stop_waiting(Waiter waiter) {
  const auto entry = waiters_.extract(waiter);
  for (const Range& range : entry.mapped().transaction.reads) {
    const auto waiting = waiters_by_range_.find({range.key, range.prefix});
    if (waiting == waiters_by_range_.end()) continue;
    waiting->second.erase(entry.key());
    if (waiting->second.empty()) waiters_by_range_.erase(waiting);
  }
  return std::move(entry.mapped());
}

void Server::expire(Waiter waiter) {
  const std::lock_guard lock(mutex_);
  if (waiters_.contains(waiter)) answer(stop_waiting(waiter), true);
}

void Server::wake(const Store::Keys& changed) {
  std::set<const std::set<Waiter>*> touched;
  std::set<Waiter> woken;
  for (const std::string& key : changed) {
    // Only a range named by a prefix of the key can hold it. Each step skips to the next such.
    auto next = waiters_by_range_.upper_bound({key, true});
    while (next != waiters_by_range_.begin()) {
      const auto& [range, waiters] = *--next;
      const auto common = std::ranges::mismatch(key, range.first);
      if (common.in2 != range.first.end()) {
        next = waiters_by_range_.upper_bound({std::string(key.begin(), common.in1), true});
      } else if ((range.second || common.in1 == key.end()) && touched.insert(&waiters).second) {
        woken.insert(waiters.begin(), waiters.end());
      }
    }
  }
  for (const Waiter& waiter : woken) answer(stop_waiting(waiter), true);
}

void Server::answer(const Request& request, bool committed) {
  Result result = store_.read(request.transaction);
  result.committed = committed;
  try {
    net::Message reply{encode(result)};
    reply_bytes_ += reply.body.size();
    if (reply.body.size() > kLongestShortReply) {
      reply.payload = std::make_shared<UnsentReply>(*this, reply.body.size());
    }
    request.responder.send(std::move(reply));
  } catch (const Error& too_large) {
    request.responder.fail(too_large);
  }
}

}  // namespace registry

Registry::Registry(const RegistryOptions& options)
    : server_(make_process_bound<registry::Server>(options)) {}

std::string Registry::address() const {
  return server_->address();
}

Counters Registry::counters() const {
  return server_->read_out().counters();
}

Metrics Registry::metrics(const Labels& labels) const {
  return server_->read_out().labelled("registry", format_id(server_->id()), labels);
}

void Registry::close() {
  wait_or_defer(*server_, [server = server_] { server->close(); });
}

}  // namespace shardwire
