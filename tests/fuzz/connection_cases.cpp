#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <future>

#include <openssl/crypto.h>

#include "net/rpc/connection.hpp"
#include "tests/fuzz/message_cases.hpp"

namespace shardwire::fuzz {
namespace {

using Requests = std::vector<std::pair<wire::Verb, Bytes>>;

void try_greeting(std::string_view input) {
  for (const net::Role role : {net::Role::Dialer, net::Role::Acceptor}) {
    net::Authenticator authenticator(role, "token");
    for (std::string_view rest = input; authenticator.expected() > 0;) {
      Bytes message = body_of(rest.substr(0, authenticator.expected()));
      rest.remove_prefix(message.size());
      message.resize(authenticator.expected());
      authenticator.receive(message);
    }
    require(authenticator.refusal().has_value(), "nobody gets in without the token");
  }
}

class Recorder final : public net::Session {
 public:
  explicit Recorder(Requests& requests) : requests_(requests) {}

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& /*responder*/) override {
    requests_.emplace_back(verb, body);
    refuse(verb);
  }

 private:
  Requests& requests_;
};

/// The requests in a stream of frames, up to the first that is cut short, is a reply or has data.
Requests leading_requests(std::string_view stream) {
  Requests requests;
  for (net::FrameHeader header; stream.size() >= sizeof header;) {
    std::memcpy(&header, stream.data(), sizeof header);
    stream.remove_prefix(sizeof header);
    const auto verb = static_cast<wire::Verb>(header.verb);
    if (verb <= wire::Verb::Failure || header.payload_size != 0 ||
        header.body_size > stream.size()) {
      break;
    }
    requests.emplace_back(verb, body_of(stream.substr(0, header.body_size)));
    stream.remove_prefix(header.body_size);
  }
  return requests;
}

void write_all(const FileDescriptor& socket, const Bytes& bytes) {
  require(::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes),
          "the socket takes the input");
}

void prove_token(const FileDescriptor& socket, const std::string& token) {
  net::Authenticator dialer(net::Role::Dialer, token);
  write_all(socket, dialer.greeting());
  while (dialer.expected() > 0) {
    Bytes message(dialer.expected());
    ::recv(socket.get(), message.data(), message.size(), MSG_WAITALL);
    write_all(socket, dialer.receive(message));
  }
  require(!dialer.refusal(), "the token is proved");
}

/// Sends the stream to a real connection, which waits for the reply to its call number 1.
void try_frames(std::string_view stream) {
  // First, so that OpenSSL is cleaned up last: a thread that ends after that leaks its state.
  OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CONFIG, nullptr);
  static const net::Network network{std::make_shared<net::Reactor>(1), "token"};
  std::array<int, 2> ends{};
  require(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0, "there is a socket");
  ::fcntl(ends[0], F_SETFL, O_NONBLOCK);
  const FileDescriptor peer(ends[1]);
  Requests served;
  int replies = 0;
  const auto ended = std::make_shared<std::promise<void>>();
  auto end = ended->get_future();
  const auto connection = net::Connection::accept(
      network, FileDescriptor(ends[0]),
      [&](const auto&) { return std::make_shared<Recorder>(served); },
      [ended](net::Connection*) { ended->set_value(); });
  connection->call(wire::Verb::Pack, {}, [&](const net::Reply&) { ++replies; });
  prove_token(peer, network.token);
  write_all(peer, body_of(stream));
  ::shutdown(peer.get(), SHUT_WR);
  end.wait();

  require(replies == 1, "a call ends exactly once");
  const Requests expected = leading_requests(stream);
  served.resize(std::min(served.size(), expected.size()));
  require(served == expected, "whole requests are served as they were sent");
}

void try_failure(std::string_view input) {
  const auto failure = unpacked<wire::FailureT>(input);
  if (!failure) return;
  const ErrorCode code = net::from_wire(*failure).code();
  require(code == ErrorCode::System || to_string(code) != "System", "an error's code has a name");
}

}  // namespace

Cases connection_cases() {
  return {{"greeting", try_greeting}, {"frame", try_frames}, {"wire.Failure", try_failure}};
}

}  // namespace shardwire::fuzz
