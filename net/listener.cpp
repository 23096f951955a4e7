#include "net/listener.hpp"

#include <utility>

#include "core/fail.hpp"
#include "net/socket.hpp"

namespace shardwire::net {
namespace {

/// With no descriptors left the socket stays readable, and accepting at once again would spin.
constexpr std::chrono::milliseconds kPauseAfterFailure{100};

}  // namespace

std::shared_ptr<Listener> Listener::start(const Network& network, const HostPort& address,
                                          SessionFactory sessions) {
  try {
    return start(network, resolve(address).front(), std::move(sessions));
  } catch (const Error& error) {
    throw in_context(address.text(), error);
  }
}

std::shared_ptr<Listener> Listener::start(const Network& network, const SocketAddress& address,
                                          SessionFactory sessions) {
  FileDescriptor socket = open_socket(address);
  const int on = 1;
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket.get(), address.get(), address.length) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    fail_system("listen");
  }
  auto listener = std::make_shared<Listener>(network, std::move(socket), std::move(sessions));
  const std::lock_guard lock(listener->mutex_);
  listener->watch_->when_readable(listener->accept_handler());
  return listener;
}

Listener::Listener(Network network, FileDescriptor socket, SessionFactory sessions)
    : network_(std::move(network)),
      sessions_(std::move(sessions)),
      address_(SocketAddress::of_socket(socket.get())),
      watch_(std::make_unique<Watch>(*network_.reactor, std::move(socket))) {}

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
  const std::lock_guard lock(mutex_);
  if (!watch_) return;
  while (FileDescriptor socket{
      ::accept4(watch_->fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    auto connection =
        Connection::accept(network_, std::move(socket), sessions_, forget_when_closed);
    connections_.emplace(connection.get(), connection);
    ++accepted_;
  }
  if (errno == EAGAIN || errno == ECONNABORTED) {
    watch_->when_readable(accept_handler());
  } else {
    pause_ = std::make_unique<Timer>(*network_.reactor, kPauseAfterFailure, accept_handler());
  }
}

void Listener::forget(Connection* connection) {
  std::unique_lock lock(mutex_);
  const auto ended = connections_.extract(connection);
  lock.unlock();
}

void Listener::close() {
  std::unique_lock lock(mutex_);
  // A forked child may hold the socket too; shutting it down still frees the port.
  if (watch_) ::shutdown(watch_->fd(), SHUT_RDWR);
  watch_.reset();
  pause_.reset();
  const auto connections = std::exchange(connections_, {});
  lock.unlock();
  for (const auto& [key, connection] : connections) connection->close();
}

}  // namespace shardwire::net
