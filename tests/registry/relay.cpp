#include "tests/registry/relay.hpp"

#include <poll.h>

#include <array>
#include <vector>

#include "core/fail.hpp"
#include "net/socket.hpp"

namespace shardwire::test {

Relay::Relay(const std::string& server)
    : server_(net::resolve(net::HostPort::parse(server)).front()),
      listener_(net::open_socket(server_)) {
  const net::SocketAddress any = net::resolve({"127.0.0.1"}).front();
  if (::bind(listener_.get(), any.get(), any.length) != 0 || ::listen(listener_.get(), 1024) != 0) {
    fail_system("listen");
  }
  thread_ = std::thread([this] { run(); });
}

Relay::~Relay() {
  ended_ = true;
  thread_.join();
}

std::string Relay::address() const {
  return net::SocketAddress::of_socket(listener_.get()).numeric().text();
}

void Relay::run() {
  // Each client's socket, and then its server's.
  std::vector<FileDescriptor> sockets;
  std::vector<FileDescriptor> forsaken;
  while (!ended_) {
    std::vector<pollfd> polled;
    polled.reserve(sockets.size() + 1);
    for (const FileDescriptor& socket : sockets) polled.push_back({socket.get(), POLLIN});
    polled.push_back({listener_.get(), POLLIN});
    ::poll(polled.data(), cut_ ? 0 : polled.size(), 10);
    if (cut_) continue;
    for (std::size_t i = 0; i < sockets.size(); ++i) {
      if (polled[i].revents == 0 || !sockets[i]) continue;
      const bool is_answer = i % 2 == 1;
      const bool counts = is_answer && answers_until_loss_ > 0;
      if (counts && --answers_until_loss_ == 0) {
        if (!tells_server_) forsaken.push_back(std::move(sockets[i]));
      } else if (forward(sockets[i].get(), sockets[i ^ 1U].get(), is_answer)) {
        continue;
      }
      sockets[i] = {};
      sockets[i ^ 1U] = {};
    }
    std::erase_if(sockets, [](const FileDescriptor& socket) { return !socket; });
    if (polled.back().revents == 0) continue;
    FileDescriptor client(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    FileDescriptor server(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    if (!client || ::connect(server.get(), server_.get(), server_.length) != 0) continue;
    net::tune_socket(sockets.emplace_back(std::move(client)).get());
    net::tune_socket(sockets.emplace_back(std::move(server)).get());
  }
}

bool Relay::forward(int from, int to, bool is_answer) {
  std::array<char, 65536> buffer;
  const ssize_t count = ::recv(from, buffer.data(), buffer.size(), 0);
  if (count <= 0) return false;
  (is_answer ? from_server_ : to_server_) += count;
  return ::send(to, buffer.data(), count, MSG_NOSIGNAL) == count;
}

}  // namespace shardwire::test
