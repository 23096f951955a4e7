#include "endpoint/queue_server.hpp"

#include <fcntl.h>

#include <bit>
#include <utility>

#include "core/random.hpp"
#include "endpoint/messages_generated.h"
#include "endpoint/served_queue.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"
#include "transport/process_memory.hpp"

namespace shardwire::endpoint {
namespace {

messages::QueueOpenedT describe_direct_posts(const messages::OpenQueueT& request, pid_t sender,
                                             WriteServer& write_server) {
  static const std::uint64_t nonce = random_id();
  messages::QueueOpenedT opened{.nonce = nonce,
                                .nonce_address = std::bit_cast<std::uint64_t>(&nonce)};
  opened.reads_sender =
      transport::ProcessMemory(sender, request.nonce_address, request.nonce).probe() == 0;
  for (const std::uint64_t id : request.regions) {
    const std::optional<Window> window = write_server.find_window(id);
    const bool on_host = window && window->memory && !window->memory->device().is_gpu();
    opened.starts.push_back(on_host ? window->place().second : 0);
    opened.sizes.push_back(on_host ? window->size : 0);
  }
  return opened;
}

}  // namespace

class QueueServer::Opening final : public net::Session {
 public:
  /// With no `others`, the connection is a Unix socket's.
  Opening(QueueServer& server, const std::shared_ptr<net::Connection>& connection,
          std::shared_ptr<net::Session> others)
      : server_(server), connection_(connection), others_(std::move(others)) {}

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    if (verb != wire::Verb::OpenQueue) {
      if (!others_) refuse(verb);
      others_->handle(verb, body, responder);
    } else if (const auto connection = connection_.lock()) {
      server_.open(body, *connection, !others_, responder);
    }
  }

 private:
  QueueServer& server_;
  std::weak_ptr<net::Connection> connection_;
  std::shared_ptr<net::Session> others_;
};

std::shared_ptr<net::Session> QueueServer::session(
    const std::shared_ptr<net::Connection>& connection) {
  return std::make_shared<Opening>(*this, connection, write_server_.session());
}

std::string QueueServer::socket_name() {
  const std::lock_guard lock(mutex_);
  if (closing_.stop_requested()) fail(ErrorCode::PeerLost, "it is closing");
  if (listener_) return socket_name_;
  socket_name_ = fmt::format("shardwire-{:016x}", random_id());
  listener_ = net::Listener::start(
      data_path_.network(), net::SocketAddress::abstract(socket_name_),
      [this](const auto& peer) { return std::make_shared<Opening>(*this, peer, nullptr); });
  return socket_name_;
}

void QueueServer::open(const Bytes& body, net::Connection& connection, bool shared,
                       const net::Responder& responder) {
  auto request = net::decode<messages::OpenQueueT>(body);
  static_cast<void>(data_path_.transports()->find(shared || request.find_socket ? "local" : "tcp"));
  if (request.find_socket) {
    responder.send({net::encode(messages::QueueOpenedT{.socket = socket_name()})});
    return;
  }
  const Hold counted = on_release([this] { --queues_; });
  if (++queues_ > kMaxQueues) {
    fail(ErrorCode::LimitExceeded, "it already serves {} queues; close some", kMaxQueues);
  }
  const pid_t sender = shared ? net::peer_process(connection.socket()) : 0;
  net::Message reply{net::encode(shared ? describe_direct_posts(request, sender, write_server_)
                                        : messages::QueueOpenedT{})};
  FileDescriptor rings;
  if (shared) {
    rings = make_rings();
    if (!reply.files.emplace_back(::fcntl(rings.get(), F_DUPFD_CLOEXEC, 0))) {
      fail_system("share a queue's rings");
    }
  }
  responder.send(std::move(reply));
  // No frame may follow that reply, so a failure from here on only ends the connection.
  const Hold ended = on_release([&connection] { connection.close(); });
  const std::shared_ptr<Stream> stream = shared ? ring_stream(rings, connection.take_socket(), true)
                                                : socket_stream(connection.take_socket());
  threads_.submit([this, counted, stream, sender, request = std::move(request)] {
    serve_queue(*stream, sender, request, write_server_, spin_, closing_.get_token());
  });
}

void QueueServer::close() {
  closing_.request_stop();
  std::unique_lock lock(mutex_);
  const auto listener = std::exchange(listener_, nullptr);
  lock.unlock();
  if (listener) listener->close();
  threads_.close();
}

}  // namespace shardwire::endpoint
