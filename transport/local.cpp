#include "transport/local.hpp"

#include <fcntl.h>

#include <bit>
#include <mutex>
#include <utility>

#include "core/mapping.hpp"
#include "core/random.hpp"
#include "net/rpc/listener.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"
#include "transport/local_gpu.hpp"

namespace shardwire::transport {
namespace {

class LocalRegistration final : public Registration {
 public:
  using Registration::Registration;

  [[nodiscard]] Bytes describe() const override {
    wire::LocalRegionT region;
    region.shared = memory().fd >= 0;
    if (!region.shared) region.address = std::bit_cast<std::uint64_t>(memory().data);
    return net::encode(region);
  }
};

/// Hands out the memfds of published regions.
class FileSession final : public net::Session {
 public:
  explicit FileSession(std::shared_ptr<const RegionTable> table) : table_(std::move(table)) {}

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    if (verb == wire::Verb::MapChunks) {
      responder.send(share_chunks(body, *table_));
      return;
    }
    if (verb != wire::Verb::MapRegions) refuse(verb);
    const auto request = net::decode<wire::RegionListT>(body);
    if (request.regions.size() > net::kMaxFilesPerMessage) invalid("too many regions at once");
    net::Message reply;
    for (const RegionId id : request.regions) {
      const auto region = table_->find(id);
      const auto held = region->hold();
      if (!reply.files.emplace_back(::fcntl(region->memory().fd, F_DUPFD_CLOEXEC, 0))) {
        fail_system("share a region");
      }
    }
    responder.send(std::move(reply));
  }

 private:
  std::shared_ptr<const RegionTable> table_;
};

class LocalTransport final : public Transport {
 public:
  LocalTransport(net::Network network, std::shared_ptr<const RegionTable> table)
      : network_(std::move(network)), table_(std::move(table)) {
    if (Mapping::shareable(1)->fd() < 0) {
      fail(ErrorCode::Unsupported, "this kernel cannot seal shared memory; it takes Linux 5.1");
    }
  }

  [[nodiscard]] std::string_view name() const override { return "local"; }
  [[nodiscard]] bool is_local() const override { return true; }

  std::unique_ptr<Registration> register_memory(const Memory& memory, Access /*access*/) override {
    return std::make_unique<LocalRegistration>(memory);
  }

  std::unique_ptr<Registration> register_gpu_memory(const Memory& memory, Access access) override {
    return register_local_gpu(memory, access);
  }

  std::shared_ptr<Channel> connect(const Remote& remote, const Handshake& handshake,
                                   const Deadline& deadline) override {
    return connect_local(network_, remote.label, handshake({}), deadline);
  }

  Accepted accept(ByteSpan /*offer*/) override {
    const std::lock_guard lock(mutex_);
    auto listener = listener_.lock();
    if (!listener) {
      socket_name_ = fmt::format("shardwire-{:016x}", random_id());
      listener = net::Listener::start(
          network_, net::SocketAddress::abstract(socket_name_),
          [table = table_](const auto&) { return std::make_shared<FileSession>(table); });
      listener_ = listener;
    }
    const wire::LocalAnswerT answer{.socket = socket_name_,
                                    .nonce = nonce_,
                                    .nonce_address = std::bit_cast<std::uint64_t>(&nonce_)};
    return {.answer = net::encode(answer), .state = listener};
  }

 private:
  net::Network network_;
  std::shared_ptr<const RegionTable> table_;
  std::uint64_t nonce_ = random_id();

  std::mutex mutex_;
  std::string socket_name_;
  std::weak_ptr<net::Listener> listener_;  ///< Open for as long as a reader is connected.
};

}  // namespace

std::unique_ptr<Transport> make_local_transport(const net::Network& network,
                                                std::shared_ptr<const RegionTable> table) {
  return std::make_unique<LocalTransport>(network, std::move(table));
}

}  // namespace shardwire::transport
