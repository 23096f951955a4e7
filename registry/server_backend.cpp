// A session with the embedded registry.
#include <mutex>
#include <utility>

#include "core/log.hpp"
#include "core/random.hpp"
#include "net/rpc/connection.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"
#include "registry/backend.hpp"
#include "registry/codec.hpp"

namespace shardwire::registry {
namespace {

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

class ServerBackend final : public Backend {
 public:
  ServerBackend(const Settings& settings, Observer& observer)
      : observer_(observer),
        address_(net::HostPort::parse(settings.address)),
        name_("the registry at " + address_.text()),
        silence_limit_(settings.silence_limit),
        network_{std::make_shared<net::Reactor>(1), settings.token} {}

  void connect(Clock::duration pause) override {
    const std::lock_guard lock(mutex_);
    after(pause, ++attempt_, &ServerBackend::dial);
  }

  void send(std::uint64_t request, std::shared_ptr<const Transaction> transaction) override {
    const auto answer = [this, request,
                         reads = transaction->reads.size()](const net::Reply& reply) {
      Result result;
      std::optional<Error> error;
      try {
        result = decode_result(reply.body());
        if (result.ranges.size() != reads) invalid("a reply lacks some ranges");
      } catch (const Error& failure) {
        error.emplace(failure.code(), failure.what());
      }
      observer_.answered(request, std::move(error), std::move(result));
    };
    const std::lock_guard lock(mutex_);
    call(current_, encode(*transaction), attempt_, answer);
  }

  void close(bool awaited) override {
    std::unique_lock lock(mutex_);
    closed_ = true;
    timer_.reset();
    const auto current = std::move(current_);
    const auto dialling = std::move(dialling_);
    lock.unlock();
    // Closing would end the session too, but this way its records are gone when the call returns.
    try {
      const wire::PresenceT leaving{.leaving = true};
      if (awaited && current) {
        current->call(wire::Verb::Transact, encode(Transaction{.urgent = true}, &leaving),
                      Deadline(kCloseLimit));
      }
    } catch (const Error& error) {
      log(LogLevel::Debug, error.what());
    }
    if (current) current->close();
    if (dialling) dialling->close();
    network_.reactor->stop();
  }

 private:
  using Step = void (ServerBackend::*)(std::uint64_t attempt);

  [[nodiscard]] bool is_current(std::uint64_t attempt) {
    const std::lock_guard lock(mutex_);
    return !closed_ && attempt == attempt_;
  }

  /// With the mutex held.
  void after(Clock::duration pause, std::uint64_t attempt, Step step) {
    if (closed_) return;
    timer_ = std::make_unique<net::Timer>(*network_.reactor, pause, [this, attempt, step] {
      try {
        if (is_current(attempt)) (this->*step)(attempt);
      } catch (...) {
        lose(attempt, current_error());
      }
    });
  }

  /// A failure can come on any thread and inside any lock, so it goes through the reactor.
  void call(const std::shared_ptr<net::Connection>& connection, Bytes body, std::uint64_t attempt,
            std::function<void(const net::Reply&)> handler) {
    const auto deliver = [this, attempt, handler = std::move(handler)](const net::Reply& reply) {
      if (!reply.error) {
        if (is_current(attempt)) handler(reply);
        return;
      }
      network_.reactor->post([this, attempt, handler, code = reply.error->code(),
                              text = std::string(reply.error->what())] {
        if (code == ErrorCode::PeerLost) lose(attempt, {code, text});
        if (is_current(attempt)) handler({.error = Error(code, text)});
      });
    };
    try {
      connection->call(wire::Verb::Transact, std::move(body), deliver);
    } catch (const Error& too_large) {
      deliver({.error = too_large});
    }
  }

  void lose(std::uint64_t attempt, const Error& error) {
    std::unique_lock lock(mutex_);
    if (closed_ || attempt != attempt_) return;
    ++attempt_;
    // Calls wait for an unreachable registry, but one that is out of descriptors may stay so.
    const bool turned_away = dialling_ && dialling_->turned_away();
    dialling_.reset();
    lock.unlock();
    observer_.lost({turned_away ? ErrorCode::LimitExceeded : error.code(), error.what()});
  }

  void dial(std::uint64_t attempt) {
    const auto lost = [this, attempt] {
      network_.reactor->post([this, attempt] {
        lose(attempt, make_error(ErrorCode::PeerLost, "lost {}: the connection ended", name_));
      });
    };
    // The name is resolved anew, since a registry that restarts may do so on another host.
    auto addresses = net::resolve(address_);
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    dialling_ = net::Connection::dial(network_, std::move(addresses), name_, [lost](const auto&) {
      return std::make_shared<LossNotice>(lost);
    });
    const wire::PresenceT presence{.writer = writer_,
                                   .attempt = attempt,
                                   .silence_limit_ms = static_cast<std::uint64_t>(
                                       silence_limit_ / std::chrono::milliseconds(1)),
                                   .welcomed = last_opened_};
    call(dialling_, encode(Transaction{.urgent = true}, &presence), attempt,
         [this, attempt](const net::Reply& reply) { finish_opening(attempt, reply); });
    after(kGreetingLimit, attempt, &ServerBackend::time_out);
  }

  void time_out(std::uint64_t attempt) {
    lose(attempt, make_error(ErrorCode::PeerLost, "lost {}: it does not answer", name_));
  }

  void finish_opening(std::uint64_t attempt, const net::Reply& reply) {
    SessionInfo session;
    try {
      const auto& result = net::verified<wire::TransactionResult>(reply.body());
      const std::lock_guard lock(mutex_);
      if (closed_) return;
      session = {result.resumed(), result.epoch(),
                 net::SocketAddress::of_socket(dialling_->socket()).numeric().host};
      // The old connection was kept until now: had it closed, the session would have ended.
      current_ = std::move(dialling_);
      net::tolerate_silence(current_->socket(),
                            std::chrono::ceil<std::chrono::milliseconds>(silence_limit_));
      last_opened_ = attempt;
      silent_periods_ = 0;
      after(silence_limit_ / kHeartbeatsPerSilenceLimit, attempt, &ServerBackend::send_heartbeat);
    } catch (const Error& error) {
      lose(attempt, error);
      return;
    }
    observer_.opened(session);
  }

  /// Counts periods rather than time, so that being suspended does not look like silence.
  void send_heartbeat(std::uint64_t attempt) {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    const std::uint64_t received = current_->bytes_received();
    silent_periods_ =
        std::exchange(bytes_received_, received) == received ? silent_periods_ + 1 : 0;
    if (silent_periods_ >= kHeartbeatsPerSilenceLimit) {
      lock.unlock();
      time_out(attempt);
      return;
    }
    call(current_, encode(Transaction{.urgent = true}), attempt, [](const net::Reply&) {});
    after(silence_limit_ / kHeartbeatsPerSilenceLimit, attempt, &ServerBackend::send_heartbeat);
  }

  static constexpr std::chrono::seconds kGreetingLimit{15};

  Observer& observer_;
  net::HostPort address_;
  std::string name_;
  Clock::duration silence_limit_;
  std::uint64_t writer_ = random_id();
  /// A thread of its own, since the endpoint's may all be copying for longer than a heartbeat.
  net::Network network_;

  std::mutex mutex_;
  bool closed_ = false;
  std::uint64_t attempt_ = 0;  ///< What belongs to an earlier one is ignored.
  std::uint64_t last_opened_ = 0;
  std::unique_ptr<net::Timer> timer_;
  std::shared_ptr<net::Connection> dialling_;
  std::shared_ptr<net::Connection> current_;
  std::uint64_t bytes_received_ = 0;
  int silent_periods_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_server_backend(const Backend::Settings& settings,
                                             Backend::Observer& observer) {
  return std::make_unique<ServerBackend>(settings, observer);
}

}  // namespace shardwire::registry
