#include "net/rpc/listener.hpp"

#include <sys/eventfd.h>
#include <sys/resource.h>

#include <algorithm>
#include <utility>

#include "core/fail.hpp"
#include "net/close_on_fork.hpp"
#include "net/listening.hpp"
#include "net/socket.hpp"

namespace shardwire::net {
namespace {

class Refusal final : public Session {
 public:
  explicit Refusal(std::size_t limit) : limit_(limit) {}

  void handle(wire::Verb /*verb*/, const Bytes& /*body*/, const Responder& /*to*/) override {
    fail(ErrorCode::LimitExceeded, "it serves at most {} connections; close idle clients", limit_);
  }

 private:
  std::size_t limit_;
};

/// Unauthenticated connections must not take the descriptors that peers and shared memory need.
ListenerLimits within_descriptors(ListenerLimits limits) {
  if (rlimit files{}; ::getrlimit(RLIMIT_NOFILE, &files) == 0) {
    limits.unauthenticated = std::min<rlim_t>(limits.unauthenticated, (files.rlim_cur / 4) + 1);
  }
  return limits;
}

FileDescriptor open_spare() {
  return FileDescriptor(::eventfd(0, EFD_CLOEXEC));
}

}  // namespace

std::shared_ptr<Listener> Listener::start(const Network& network, const HostPort& address,
                                          SessionFactory sessions) {
  try {
    return start(network, resolve_for_listening(address), std::move(sessions));
  } catch (const Error& error) {
    throw in_context(address.text(), error);
  }
}

std::shared_ptr<Listener> Listener::start(const Network& network, const SocketAddress& address,
                                          SessionFactory sessions, ListenerLimits limits) {
  FileDescriptor socket = open_listening_socket(address);
  auto listener =
      std::make_shared<Listener>(network, std::move(socket), std::move(sessions), limits);
  const std::lock_guard lock(listener->mutex_);
  listener->watch_->when_readable(listener->accept_handler());
  return listener;
}

Listener::Listener(Network network, FileDescriptor socket, SessionFactory sessions,
                   ListenerLimits limits)
    : network_(std::move(network)),
      sessions_(std::move(sessions)),
      limits_(within_descriptors(limits)),
      address_(SocketAddress::of_socket(socket.get())),
      watch_(std::make_unique<Watch>(*network_.reactor, std::move(socket))),
      spare_(open_spare()) {
  if (!spare_) fail_system("listen");
}

Listener::~Listener() {
  close();
}

std::function<void()> Listener::accept_handler() {
  return [weak = weak_from_this()] {
    if (const auto self = weak.lock()) self->accept_waiting();
  };
}

void Listener::accept_waiting() {
  const auto forget_when_closed = [weak = weak_from_this()](Connection* connection) {
    if (const auto self = weak.lock()) self->forget(connection);
  };
  const auto admit_when_authenticated = [weak = weak_from_this()](const auto& connection) {
    const auto self = weak.lock();
    return self ? self->admit(connection) : nullptr;
  };
  std::unique_lock lock(mutex_);
  if (!watch_) return;
  if (!spare_) spare_ = open_spare();
  int failure = 0;
  while (failure == 0 && unauthenticated_.size() < limits_.unauthenticated) {
    FileDescriptor socket = accept_socket(watch_->fd());
    if (!socket) {
      failure = errno;
      continue;
    }
    auto connection = Connection::accept(network_, std::move(socket), admit_when_authenticated,
                                         forget_when_closed);
    connections_.emplace(connection.get(), connection);
    unauthenticated_.emplace(connection.get(), paused_);
    ++accepted_;
  }
  if (failure == EAGAIN || failure == ECONNABORTED) {
    watch_->when_readable(accept_handler());
    return;
  }
  const auto slow = slow_to_authenticate();
  if (is_out_of_files(failure) && turn_away_next()) {
    watch_->when_readable(accept_handler());
  } else {
    // The socket stays readable, and accepting at once again would spin.
    pause_ = std::make_unique<Timer>(*network_.reactor, kOpeningTick, accept_handler());
    paused_ += kOpeningTick;
  }
  lock.unlock();
  for (const auto& connection : slow) connection->close();
  if (is_out_of_files(failure)) {
    warnings_.log("files", LogLevel::Warning, "cannot accept connections: " + errno_text(failure));
  }
}

/// Uses the spare descriptor to tell the next peer that there are no others; left in the backlog,
/// it would wait without knowing why. False if even that fails.
bool Listener::turn_away_next() {
  const Bytes greeting = Authenticator::greeting_out_of_files();
  // Otherwise another listener, or a thread that dials, could take the spare's place.
  const auto lock = lock_closed_on_fork();
  spare_ = {};
  FileDescriptor socket(::accept4(watch_->fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  const bool served = socket || errno == EAGAIN;
  if (socket) ::send(socket.get(), greeting.data(), greeting.size(), MSG_NOSIGNAL);
  socket = {};
  spare_ = open_spare();
  return served;
}

std::vector<std::shared_ptr<Connection>> Listener::slow_to_authenticate() const {
  std::vector<std::shared_ptr<Connection>> slow;
  const auto cutoff = paused_ - kShortestAuthenticationLimit;
  for (const auto& [connection, accepted] : unauthenticated_) {
    if (accepted < cutoff) slow.push_back(connections_.at(connection));
  }
  return slow;
}

std::shared_ptr<Session> Listener::admit(const std::shared_ptr<Connection>& connection) {
  std::unique_lock lock(mutex_);
  unauthenticated_.erase(connection.get());
  const bool full = connections_.size() - unauthenticated_.size() > limits_.peers;
  lock.unlock();
  if (full) return std::make_shared<Refusal>(limits_.peers);
  return sessions_ ? sessions_(connection) : nullptr;
}

void Listener::forget(Connection* connection) {
  std::unique_lock lock(mutex_);
  unauthenticated_.erase(connection);
  const auto ended = connections_.extract(connection);
  lock.unlock();
}

void Listener::close() {
  std::unique_lock lock(mutex_);
  // A child that is about to exec holds the socket too; shutting it down still frees the port.
  if (watch_) ::shutdown(watch_->fd(), SHUT_RDWR);
  watch_.reset();
  spare_ = {};
  pause_.reset();
  unauthenticated_.clear();
  const auto connections = std::exchange(connections_, {});
  lock.unlock();
  for (const auto& [key, connection] : connections) connection->close();
}

}  // namespace shardwire::net
