#include "tools/synthetic/plain_socket.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <limits>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "net/listening.hpp"
#include "net/socket.hpp"
#include "tools/cli/signals.hpp"

namespace shardwire::tools::bench {
namespace {

/// How long a system call may block before deadlines and interrupts are looked at.
constexpr int kBlockMilliseconds = 100;
constexpr Seconds kProofLimit{10};

void await_event(int socket, short event, const Deadline& deadline, std::string_view activity) {
  pollfd watched{.fd = socket, .events = event};
  while (::poll(&watched, 1, kBlockMilliseconds) <= 0) deadline.check(activity);
}

/// Returns 0, or errno.
int connect_socket(int socket, const net::SocketAddress& address, const Deadline& deadline) {
  if (::connect(socket, address.get(), address.length) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  await_event(socket, POLLOUT, deadline, "connecting to " + address.numeric().text());
  int number = 0;
  socklen_t length = sizeof number;
  ::getsockopt(socket, SOL_SOCKET, SO_ERROR, &number, &length);
  return number;
}

}  // namespace

Deadline no_deadline(std::stop_token stop) {
  return Deadline(Seconds(std::numeric_limits<double>::infinity()), std::move(stop));
}

PlainSocket PlainSocket::dial(const std::string& address, const std::string& token,
                              const Deadline& deadline) {
  int number = 0;
  for (const net::SocketAddress& candidate : net::resolve(net::HostPort::parse(address))) {
    FileDescriptor socket = net::open_socket(candidate);
    number = socket ? connect_socket(socket.get(), candidate, deadline) : errno;
    if (number != 0) continue;
    PlainSocket connection(std::move(socket), address);
    connection.authenticate(net::Role::Dialer, token, deadline);
    return connection;
  }
  fail(ErrorCode::PeerLost, "cannot connect to {}: {}", address, errno_text(number));
}

PlainSocket::PlainSocket(FileDescriptor socket, std::string peer)
    : socket_(std::move(socket)), peer_(std::move(peer)) {
  net::tune_socket(socket_.get());
  ::fcntl(socket_.get(), F_SETFL, 0);
  const timeval limit{.tv_usec = kBlockMilliseconds * 1000};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
}

void PlainSocket::demand_token(const std::string& token, const Deadline& deadline) {
  authenticate(net::Role::Acceptor, token, deadline.within(kProofLimit));
}

void PlainSocket::authenticate(net::Role role, const std::string& token, const Deadline& deadline) {
  net::Authenticator authenticator(role, token);
  const Bytes greeting = authenticator.greeting();
  send(std::as_bytes(std::span(greeting)), deadline);
  while (authenticator.expected() > 0) {
    Bytes message(authenticator.expected());
    receive(std::as_writable_bytes(std::span(message)), deadline);
    const Bytes answer = authenticator.receive(message);
    send(std::as_bytes(std::span(answer)), deadline);
  }
  if (authenticator.refusal()) throw in_context(peer_, *authenticator.refusal());
}

std::size_t PlainSocket::moved(ssize_t result, const Deadline& deadline) const {
  const int number = errno;
  throw_if_stop_requested();
  if (result > 0) return result;
  if (result == 0) fail(ErrorCode::PeerLost, "{} closed the connection", peer_);
  if (number != EAGAIN && number != EINTR) {
    fail(ErrorCode::PeerLost, "lost {}: {}", peer_, errno_text(number));
  }
  deadline.check("waiting for " + peer_);
  return 0;
}

void PlainSocket::send(std::span<const std::byte> bytes, const Deadline& deadline) {
  while (!bytes.empty()) {
    const ssize_t result = ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    bytes = bytes.subspan(moved(result, deadline));
  }
}

void PlainSocket::receive(std::span<std::byte> bytes, const Deadline& deadline) {
  while (!bytes.empty()) {
    const ssize_t result = ::recv(socket_.get(), bytes.data(), bytes.size(), MSG_WAITALL);
    bytes = bytes.subspan(moved(result, deadline));
  }
}

void PlainSocket::send_text(std::string_view text, const Deadline& deadline) {
  const std::uint64_t size = text.size();
  send(std::as_bytes(std::span(&size, 1)), deadline);
  send(std::as_bytes(std::span(text)), deadline);
}

std::string PlainSocket::receive_text(const Deadline& deadline) {
  std::uint64_t size = 0;
  receive(std::as_writable_bytes(std::span(&size, 1)), deadline);
  if (size > 256 * kMiB) fail(ErrorCode::PeerLost, "{} is not `shardwire bench`", peer_);
  std::string text(size, '\0');
  receive(std::as_writable_bytes(std::span(text)), deadline);
  return text;
}

std::string PlainSocket::local_host() const {
  return net::SocketAddress::of_socket(socket_.get()).numeric().host;
}

PlainListener::PlainListener(const net::HostPort& address) {
  try {
    socket_ = net::open_listening_socket(net::resolve_for_listening(address));
  } catch (const Error& error) {
    throw in_context(address.text(), error);
  }
}

std::string PlainListener::address() const {
  return net::reachable(net::SocketAddress::of_socket(socket_.get()).numeric()).text();
}

PlainSocket PlainListener::accept() {
  while (true) {
    await_event(socket_.get(), POLLIN, no_deadline(), "listening");
    net::SocketAddress peer;
    FileDescriptor socket(::accept4(socket_.get(), reinterpret_cast<sockaddr*>(&peer.storage),
                                    &peer.length, SOCK_CLOEXEC));
    if (socket) return {std::move(socket), peer.numeric().text()};
    if (errno != EAGAIN && errno != ECONNABORTED) fail_system("accept a connection");
  }
}

}  // namespace shardwire::tools::bench
