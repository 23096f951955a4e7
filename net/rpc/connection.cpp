#include "net/rpc/connection.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "net/close_on_fork.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"

namespace shardwire::net {
namespace {

constexpr std::chrono::seconds kDialLimit{10};
constexpr std::chrono::seconds kAuthenticationLimit{5};
/// After this many reads, other connections get a turn.
constexpr int kReadsPerTurn = 64;
constexpr std::int64_t kHeaderBytes = sizeof(FrameHeader);

/// Copies of an exception share their text, and other threads get a text of their own.
Reply failed_with(const Error& error) {
  return {.error = Error(error.code(), error.what())};
}

bool is_reply(const FrameHeader& header) {
  const auto verb = static_cast<wire::Verb>(header.verb);
  return verb == wire::Verb::Reply || verb == wire::Verb::Failure;
}

}  // namespace

const Bytes& Reply::body() const {
  if (error) throw Error(*error);
  return message.body;
}

void Responder::respond(wire::Verb verb, Message message) const {
  const auto connection = connection_.lock();
  if (connection && call_ != 0) connection->send(verb, call_, std::move(message));
}

void Responder::send(Message message) const {
  respond(wire::Verb::Reply, std::move(message));
}

void Responder::fail(const Error& error) const {
  respond(wire::Verb::Failure, {encode(to_wire(error))});
}

void Session::refuse(wire::Verb verb) {
  fail(ErrorCode::Unsupported,
       "request {} is not served here; check that the address is of the right kind",
       static_cast<int>(verb));
}

Connection::Connection(const Network& network, Role role, std::string peer, SessionFactory sessions)
    : reactor_(network.reactor),
      peer_(std::move(peer)),
      sessions_(std::move(sessions)),
      authenticator_(role, network.token) {}

Connection::~Connection() {
  close();
}

std::shared_ptr<Connection> Connection::dial(const Network& network,
                                             std::vector<SocketAddress> addresses, std::string peer,
                                             SessionFactory sessions) {
  auto connection =
      std::make_shared<Connection>(network, Role::Dialer, std::move(peer), std::move(sessions));
  std::ranges::reverse(addresses);
  connection->untried_ = std::move(addresses);
  connection->start_timer(kDialLimit);
  connection->dial_next();
  return connection;
}

std::shared_ptr<Connection> Connection::accept(const Network& network, FileDescriptor socket,
                                               SessionFactory sessions,
                                               std::function<void(Connection*)> closed) {
  auto connection =
      std::make_shared<Connection>(network, Role::Acceptor, "a peer", std::move(sessions));
  connection->watch_ = std::make_unique<Watch>(*network.reactor, std::move(socket));
  connection->on_closed_ = std::move(closed);
  connection->start_timer(kAuthenticationLimit);
  connection->start_authenticating();
  return connection;
}

std::function<void()> Connection::handler(void (Connection::*method)()) {
  return [weak = weak_from_this(), method] {
    const auto self = weak.lock();
    if (!self) return;
    try {
      (*self.*method)();
    } catch (...) {
      self->lose(current_error().what());
    }
  };
}

void Connection::start_timer(Clock::duration limit) {
  const std::lock_guard lock(mutex_);
  if (stage_ == Stage::Open || stage_ == Stage::Closed) return;
  opening_timer_ =
      std::make_unique<Timer>(*reactor_, kOpeningTick, [weak = weak_from_this(), limit] {
        const auto self = weak.lock();
        if (!self) return;
        if (limit > kOpeningTick) {
          self->start_timer(limit - kOpeningTick);
          return;
        }
        std::unique_lock timer_lock(self->mutex_);
        if (self->stage_ == Stage::Open) return;
        timer_lock.unlock();
        self->lose("it does not answer");
      });
}

/// For a connection that the listener has ended. No request has been sent before it is open.
bool Connection::dial_again_if_slow() {
  {
    const std::lock_guard lock(mutex_);
    if (stage_ != Stage::Authenticating || !dialled_ ||
        Clock::now() - dialled_->second < kShortestAuthenticationLimit) {
      return false;
    }
    stage_ = Stage::Dialing;
    outbound_ = {};
    awaiting_writable_ = false;
  }
  inbound_ = {};
  authenticator_ = authenticator_.anew();
  untried_.push_back(dialled_->first);
  dial_next();
  return true;
}

void Connection::dial_next() {
  while (!untried_.empty()) {
    const SocketAddress address = untried_.back();
    untried_.pop_back();
    dialled_ = {address, Clock::now()};
    FileDescriptor socket = open_socket(address);
    if (!socket ||
        (::connect(socket.get(), address.get(), address.length) != 0 && errno != EINPROGRESS)) {
      dial_errno_ = errno;
      continue;
    }
    const std::lock_guard lock(mutex_);
    if (stage_ == Stage::Closed) return;
    watch_ = std::make_unique<Watch>(*reactor_, std::move(socket));
    watch_->when_writable(handler(&Connection::finish_dialing));
    return;
  }
  if (is_out_of_files(dial_errno_)) {
    // PeerLost, so that those who reconnect try again.
    end(make_error(ErrorCode::PeerLost, "cannot reach {}: {}", peer_, errno_text(dial_errno_)));
  } else {
    lose(errno_text(dial_errno_));
  }
}

void Connection::finish_dialing() {
  {
    // Also waits until dial_next has left the Watch, which the next attempt replaces.
    const std::lock_guard lock(mutex_);
    socklen_t length = sizeof dial_errno_;
    ::getsockopt(watch_->fd(), SOL_SOCKET, SO_ERROR, &dial_errno_, &length);
  }
  if (dial_errno_ == 0) {
    start_authenticating();
  } else {
    dial_next();
  }
}

void Connection::start_authenticating() {
  tune_socket(watch_->fd());
  const std::lock_guard lock(mutex_);
  if (stage_ == Stage::Closed) return;
  stage_ = Stage::Authenticating;
  outbound_.push_raw(authenticator_.greeting());
  watch_->when_readable(handler(&Connection::receive));
  flush();
}

ssize_t Connection::receive_authentication() {
  Bytes& buffer = inbound_.message.body;
  buffer.resize(authenticator_.expected());
  const ssize_t count = receive_some(socket(), std::span(buffer).subspan(inbound_.received));
  if (count <= 0) return count;
  inbound_.received += count;
  if (inbound_.received < std::ssize(buffer)) return count;

  Bytes response = authenticator_.receive(std::exchange(inbound_, {}).message.body);
  {
    const std::lock_guard lock(mutex_);
    outbound_.push_raw(std::move(response));
    flush();
  }
  if (const auto& refusal = authenticator_.refusal()) {
    end(in_context("cannot use " + peer_, *refusal));
  } else if (authenticator_.expected() == 0) {
    open();
  }
  return count;
}

void Connection::open() {
  const auto session = sessions_ ? sessions_(shared_from_this()) : nullptr;
  const std::lock_guard lock(mutex_);
  if (stage_ == Stage::Closed) return;
  stage_ = Stage::Open;
  session_ = session;
  opening_timer_.reset();
  outbound_.append(std::move(held_until_open_));
  flush();
}

void Connection::receive() {
  for (int reads = 0; reads < kReadsPerTurn; ++reads) {
    if (closed()) return;
    const ssize_t count =
        authenticator_.expected() > 0 ? receive_authentication() : receive_frame();
    if (count > 0) continue;
    if (count < 0 && errno == EAGAIN) break;
    const std::string reason = count == 0 ? "it closed the connection" : errno_text(errno);
    if (!dial_again_if_slow()) lose(reason);
    return;
  }
  watch_->when_readable(handler(&Connection::receive));
}

ssize_t Connection::receive_frame() {
  auto& [header, message, received] = inbound_;
  ssize_t count = 0;
  if (received < kHeaderBytes) {
    const std::span bytes(reinterpret_cast<std::uint8_t*>(&header), sizeof header);
    count = receive_some(socket(), bytes.subspan(received), &message.files);
  } else if (received < kHeaderBytes + header.body_size) {
    // The body grows with what has arrived, so a false length allocates little memory.
    const std::int64_t filled = received - kHeaderBytes;
    if (filled == std::ssize(message.body)) {
      message.body.resize(std::min<std::int64_t>(header.body_size, std::max(8 * filled, kMiB)));
    }
    count = receive_some(socket(), std::span(message.body).subspan(filled));
  } else {
    count = message.payload->pump(socket());
  }
  if (count <= 0) return count;
  received += count;
  bytes_received_.fetch_add(count, std::memory_order_relaxed);
  if (received < kHeaderBytes) return count;
  if (received == kHeaderBytes) admit_frame();
  if (received - kHeaderBytes - header.body_size == header.payload_size) {
    dispatch(std::exchange(inbound_, {}));
  }
  return count;
}

void Connection::admit_frame() {
  const FrameHeader& header = inbound_.header;
  if (header.body_size > kMaxMessageBytes) {
    invalid("it sent a message of {} bytes, and the limit is {}", header.body_size,
            kMaxMessageBytes);
  }
  std::shared_ptr<Payload> sink;
  if (static_cast<wire::Verb>(header.verb) == wire::Verb::Reply) {
    const std::lock_guard lock(mutex_);
    if (const auto call = pending_.find(header.call); call != pending_.end()) {
      sink = call->second.sink;
    }
  }
  if (header.payload_size != (sink ? sink->size() : 0)) {
    invalid("it sent {} bytes of data that do not fit the request", header.payload_size);
  }
  inbound_.message.payload = std::move(sink);
}

void Connection::dispatch(Inbound frame) {
  const auto verb = static_cast<wire::Verb>(frame.header.verb);
  if (is_reply(frame.header)) {
    Reply reply{.message = std::move(frame.message)};
    if (verb == wire::Verb::Failure) {
      reply.error = in_context(peer_, from_wire(decode<wire::FailureT>(reply.message.body)));
    }
    std::unique_lock lock(mutex_);
    const auto call = pending_.extract(frame.header.call);
    lock.unlock();
    if (call) call.mapped().handler(std::move(reply));
    return;
  }
  std::unique_lock lock(mutex_);
  const auto session = session_;
  lock.unlock();
  const Responder responder(weak_from_this(), frame.header.call);
  try {
    if (!session) fail(ErrorCode::Unsupported, "this end of the connection serves no requests");
    session->handle(verb, frame.message.body, responder);
  } catch (...) {
    responder.fail(current_error());
  }
}

void Connection::call(wire::Verb verb, Bytes body, ReplyHandler handler,
                      std::shared_ptr<Payload> sink) {
  std::unique_lock lock(mutex_);
  if (failure_) {
    Reply reply = failed_with(*failure_);
    lock.unlock();
    handler(std::move(reply));
    return;
  }
  (stage_ == Stage::Open ? outbound_ : held_until_open_)
      .push_frame(static_cast<std::uint16_t>(verb), ++last_call_, {std::move(body)});
  pending_.emplace(last_call_, Pending{std::move(handler), std::move(sink)});
  flush();
}

Message Connection::call(wire::Verb verb, Bytes body, const Deadline& deadline) {
  const auto replies = std::make_shared<Mailbox<Reply>>();
  call(verb, std::move(body), [replies](Reply reply) { replies->push(std::move(reply)); });
  Reply reply = replies->pop(deadline, "waiting for " + peer_);
  if (reply.error) throw Error(*reply.error);
  return std::move(reply.message);
}

void Connection::notify(wire::Verb verb, Bytes body) {
  send(verb, 0, {std::move(body)});
}

void Connection::send(wire::Verb verb, std::uint64_t call, Message message) {
  const std::lock_guard lock(mutex_);
  if (stage_ == Stage::Closed) return;
  (stage_ == Stage::Open ? outbound_ : held_until_open_)
      .push_frame(static_cast<std::uint16_t>(verb), call, std::move(message));
  flush();
}

void Connection::flush() {
  if (awaiting_writable_ || stage_ == Stage::Dialing || stage_ == Stage::Closed) return;
  const int number = outbound_.flush(watch_->fd());
  if (number == 0) return;
  awaiting_writable_ = true;
  if (number == EAGAIN) {
    watch_->when_writable(handler(&Connection::resume_sending));
  } else {
    // The read handler ends the connection, so that a sender may hold locks of its own.
    ::shutdown(watch_->fd(), SHUT_RDWR);
  }
}

void Connection::resume_sending() {
  const std::lock_guard lock(mutex_);
  awaiting_writable_ = false;
  flush();
}

bool Connection::closed() const {
  const std::lock_guard lock(mutex_);
  return stage_ == Stage::Closed;
}

void Connection::close() {
  end(make_error(ErrorCode::PeerLost, "the connection to {} was closed", peer_));
}

FileDescriptor Connection::take_socket() {
  FileDescriptor taken = open_closed_on_fork([&] { return ::fcntl(socket(), F_DUPFD_CLOEXEC, 0); });
  // ThreadSanitizer does not follow fcntl. Only dup3 shows it that the copy orders its two ends.
  if (!taken || ::dup3(socket(), taken.get(), O_CLOEXEC) < 0) fail_system("take over a connection");
  std::unique_lock lock(mutex_);
  socket_taken_ = true;
  lock.unlock();
  close();
  return taken;
}

void Connection::lose(std::string_view reason) {
  std::unique_lock lock(mutex_);
  const bool was_open = stage_ == Stage::Open;
  lock.unlock();
  end(was_open ? make_error(ErrorCode::PeerLost, "lost {}: {}", peer_, reason)
               : make_error(ErrorCode::PeerLost,
                            "cannot reach {}: {}; check the address, and that it is running", peer_,
                            reason));
}

void Connection::end(const Error& error) {
  std::unique_lock lock(mutex_);
  if (stage_ == Stage::Closed) return;
  stage_ = Stage::Closed;
  failure_ = failed_with(error).error;
  if (watch_ && !socket_taken_) ::shutdown(watch_->fd(), SHUT_RDWR);
  opening_timer_.reset();
  const SendQueue unsent = std::exchange(outbound_, {});
  const auto pending = std::exchange(pending_, {});
  auto session = std::exchange(session_, nullptr);
  lock.unlock();

  for (const auto& [number, call] : pending) call.handler(failed_with(error));
  session.reset();
  if (on_closed_) on_closed_(this);
}

}  // namespace shardwire::net
