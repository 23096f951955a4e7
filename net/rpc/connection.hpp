#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "net/address.hpp"
#include "net/auth/authenticator.hpp"
#include "net/rpc/frame.hpp"
#include "net/rpc/reactor.hpp"

namespace shardwire::wire {
enum class Verb : std::uint16_t;
}

namespace shardwire::net {

class Connection;

/// What all connections of one endpoint share.
struct Network {
  std::shared_ptr<Reactor> reactor;
  std::string token;
};

/// The limits on opening a connection are counted in these, one timer at a time. So a process that
/// was stopped or starved reads what has arrived before it blames its peer.
inline constexpr std::chrono::milliseconds kOpeningTick{100};
/// No listener gives a peer less time to prove the token.
inline constexpr std::chrono::seconds kShortestAuthenticationLimit{1};

struct Reply {
  std::optional<Error> error;
  Message message;

  /// The body, or throws the error.
  [[nodiscard]] const Bytes& body() const;
};

/// Answers one request, at any time and from any thread.
class Responder {
 public:
  Responder() = default;
  Responder(std::weak_ptr<Connection> connection, std::uint64_t call)
      : connection_(std::move(connection)), call_(call) {}

  void send(Message message) const;
  void fail(const Error& error) const;

 private:
  void respond(wire::Verb verb, Message message) const;

  std::weak_ptr<Connection> connection_;
  std::uint64_t call_ = 0;
};

/// Serves one authenticated peer, and is destroyed when the connection ends.
class Session : Immovable {
 public:
  virtual ~Session() = default;
  /// Called in order, on a reactor thread. An Error that it throws becomes the reply.
  virtual void handle(wire::Verb verb, const Bytes& body, const Responder& responder) = 0;

 protected:
  [[noreturn]] static void refuse(wire::Verb verb);
};

using SessionFactory = std::function<std::shared_ptr<Session>(const std::shared_ptr<Connection>&)>;

/// A stream of framed requests and replies in both directions, opened by proving the token.
class Connection : public std::enable_shared_from_this<Connection>, Immovable {
 public:
  using ReplyHandler = std::function<void(Reply)>;

  /// Returns at once: requests wait for the connection, or fail with it. `peer` names the other
  /// end in errors, as in "the registry at HOST:PORT". It dials again if the listener tires of
  /// waiting for this process.
  static std::shared_ptr<Connection> dial(const Network& network,
                                          std::vector<SocketAddress> addresses, std::string peer,
                                          SessionFactory sessions = {});
  /// `closed` is called once, when the connection ends.
  static std::shared_ptr<Connection> accept(const Network& network, FileDescriptor socket,
                                            SessionFactory sessions,
                                            std::function<void(Connection*)> closed);

  Connection(const Network& network, Role role, std::string peer, SessionFactory sessions);
  ~Connection();

  /// `handler` runs exactly once, on any thread. After a failure, `sink` may still be in a `pump`.
  void call(wire::Verb verb, Bytes body, ReplyHandler handler, std::shared_ptr<Payload> sink = {});
  Message call(wire::Verb verb, Bytes body, const Deadline& deadline);
  void notify(wire::Verb verb, Bytes body);
  void close();
  /// Ends this object's use of the socket, and leaves it connected for another protocol. Only from
  /// a session or a reply's handler, where no later byte has been read.
  FileDescriptor take_socket();

  [[nodiscard]] bool closed() const;
  /// Why a Unix socket, which answers at once, could not be dialled; else 0.
  [[nodiscard]] int dial_errno() const { return closed() ? dial_errno_ : 0; }
  /// Whether the peer had no descriptor for this connection. Only on its reactor's one thread.
  [[nodiscard]] bool turned_away() const { return authenticator_.peer_is_out_of_files(); }
  /// Rises for as long as the peer is heard from, also in the middle of a long message.
  [[nodiscard]] std::uint64_t bytes_received() const { return bytes_received_; }
  /// Only once a reply has come.
  [[nodiscard]] int socket() const { return watch_->fd(); }

 private:
  friend class Responder;
  enum class Stage : std::uint8_t { Dialing, Authenticating, Open, Closed };
  struct Pending {
    ReplyHandler handler;
    std::shared_ptr<Payload> sink;
  };
  /// What is arriving. Only the one outstanding read handler touches it.
  struct Inbound {
    FrameHeader header;
    Message message;
    std::int64_t received = 0;  ///< Of the header, the body and the payload together.
  };

  std::function<void()> handler(void (Connection::*method)());
  void start_timer(Clock::duration limit);
  bool dial_again_if_slow();
  void dial_next();
  void finish_dialing();
  void start_authenticating();
  ssize_t receive_authentication();
  void open();
  void receive();
  ssize_t receive_frame();
  void admit_frame();
  void dispatch(Inbound frame);
  void send(wire::Verb verb, std::uint64_t call, Message message);
  void flush();  ///< With the mutex held.
  void resume_sending();
  void lose(std::string_view reason);
  void end(const Error& error);

  std::shared_ptr<Reactor> reactor_;
  std::string peer_;
  SessionFactory sessions_;
  std::function<void(Connection*)> on_closed_;

  std::vector<SocketAddress> untried_;
  std::optional<std::pair<SocketAddress, Clock::time_point>> dialled_;
  int dial_errno_ = 0;
  Authenticator authenticator_;
  Inbound inbound_;
  std::atomic<std::uint64_t> bytes_received_ = 0;

  mutable std::mutex mutex_;
  Stage stage_ = Stage::Dialing;
  std::optional<Error> failure_;
  std::unique_ptr<Watch> watch_;
  std::unique_ptr<Timer> opening_timer_;
  std::shared_ptr<Session> session_;
  SendQueue held_until_open_;
  SendQueue outbound_;
  bool awaiting_writable_ = false;
  bool socket_taken_ = false;
  std::uint64_t last_call_ = 0;
  std::unordered_map<std::uint64_t, Pending> pending_;
};

}  // namespace shardwire::net
