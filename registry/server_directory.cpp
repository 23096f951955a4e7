// The Directory of a process that uses the embedded registry.
#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "core/log.hpp"
#include "net/connection.hpp"
#include "net/message.hpp"
#include "registry/codec.hpp"
#include "registry/ranges.hpp"

namespace shardwire::registry {
namespace {

constexpr Seconds kOpenLimit{15};
constexpr Seconds kCloseLimit{2};
constexpr std::chrono::milliseconds kRedialPause{250};

/// Tells its owner when a connection that had opened is lost.
class LossNotice final : public net::Session {
 public:
  explicit LossNotice(std::function<void()> lost) : lost_(std::move(lost)) {}
  ~LossNotice() override { lost_(); }

  void handle(wire::Verb verb, const Bytes& /*body*/, const net::Responder& /*to*/) override {
    refuse(verb);
  }

 private:
  std::function<void()> lost_;
};

class ServerDirectory final : public Directory,
                              public std::enable_shared_from_this<ServerDirectory> {
 public:
  ServerDirectory(net::Network network, const net::HostPort& address)
      : network_(std::move(network)), address_(address.text()), resolved_(net::resolve(address)) {}

  void submit(Transaction transaction, Handler handler) override {
    ++requests_;
    Bytes request = encode(transaction);
    const std::size_t reads = transaction.reads.size();
    const std::lock_guard lock(mutex_);
    if (closed_) {
      handler(Error(ErrorCode::Cancelled, "the connection was closed"), {});
      return;
    }
    connect();
    if (transaction.conditions.empty()) remember(std::move(transaction));
    connection_->call(wire::Verb::Transact, std::move(request),
                      [reads, handler = std::move(handler)](const net::Reply& reply) {
                        Result result;
                        try {
                          result = decode_result(reply.body());
                          if (result.ranges.size() != reads) invalid("a reply lacks some ranges");
                        } catch (const Error& error) {
                          handler(error, {});
                          return;
                        }
                        handler({}, std::move(result));
                      });
  }

  std::string local_host() override {
    const std::lock_guard lock(mutex_);
    return net::SocketAddress::of_socket(connection_->socket()).numeric().host;
  }

  [[nodiscard]] std::string address() const override { return address_; }
  [[nodiscard]] std::uint64_t requests() const override { return requests_; }

  void close() override {
    std::unique_lock lock(mutex_);
    closed_ = true;
    const auto connection = std::move(connection_);
    Transaction farewell;
    for (const auto& [key, value] : std::exchange(own_, {}))
      farewell.erases.push_back({key, false});
    lock.unlock();
    if (!connection) return;
    // Closing would erase them too, but this way they are gone when the call returns.
    try {
      if (!farewell.erases.empty()) {
        connection->call(wire::Verb::Transact, encode(farewell), Deadline(kCloseLimit));
      }
    } catch (const Error& error) {
      log(LogLevel::Debug, error.what());
    }
    connection->close();
  }

 private:
  void remember(Transaction transaction) {
    for (const Range& range : transaction.erases) {
      const auto [first, last] = entries_in(own_, range);
      own_.erase(first, last);
    }
    for (Record& record : transaction.writes) {
      if (!record.durable) own_.insert_or_assign(std::move(record.key), std::move(record.value));
    }
  }

  void connect() {
    if (connection_ && !connection_->closed()) return;
    const auto lost = [weak = weak_from_this()] {
      if (const auto self = weak.lock()) self->redial_later();
    };
    connection_ =
        net::Connection::dial(network_, resolved_, "the registry at " + address_,
                              [lost](const auto&) { return std::make_shared<LossNotice>(lost); });
    if (own_.empty()) return;
    Transaction announcement;
    for (const auto& [key, value] : own_) announcement.writes.push_back({key, value});
    connection_->call(wire::Verb::Transact, encode(announcement), [lost](const net::Reply& reply) {
      if (reply.error) lost();
    });
  }

  void redial_later() {
    const std::lock_guard lock(timer_mutex_);
    redial_ =
        std::make_unique<net::Timer>(*network_.reactor, kRedialPause, [weak = weak_from_this()] {
          const auto self = weak.lock();
          if (!self) return;
          const std::lock_guard connect_lock(self->mutex_);
          if (!self->own_.empty()) self->connect();
        });
  }

  net::Network network_;
  std::string address_;
  std::vector<net::SocketAddress> resolved_;
  std::atomic<std::uint64_t> requests_ = 0;

  std::mutex timer_mutex_;
  std::unique_ptr<net::Timer> redial_;

  std::mutex mutex_;
  bool closed_ = false;
  std::map<std::string, Bytes> own_;
  std::shared_ptr<net::Connection> connection_;
};

}  // namespace

std::shared_ptr<Directory> open_directory(const std::string& address, const net::Network& network) {
  auto directory = std::make_shared<ServerDirectory>(network, net::HostPort::parse(address));
  directory->transact({}, Deadline(kOpenLimit));
  return directory;
}

}  // namespace shardwire::registry
