#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "core/bytes.hpp"
#include "net/release.hpp"

namespace shardwire::net {

enum class Role : std::uint8_t { Dialer, Acceptor };

/// HMAC-SHA256.
Bytes sign(const std::string& token, ByteSpan message);

/// The exchange that opens a connection, with no I/O of its own.
///
/// Each end sends a greeting: "SHWR", its Release, and a nonce. The
/// dialer then proves the token with an HMAC of both greetings, and only then does the acceptor.
class Authenticator {
 public:
  Authenticator(Role role, std::string token);

  /// The same end at the start of a new exchange.
  [[nodiscard]] Authenticator anew() const { return {role_, token_}; }
  [[nodiscard]] Bytes greeting() const;
  /// All that an acceptor with no descriptor to spare says: a greeting with a fixed nonce.
  static Bytes greeting_out_of_files();
  [[nodiscard]] bool peer_is_out_of_files() const;
  /// The size of the peer's next message; 0 once the exchange is over.
  [[nodiscard]] std::size_t expected() const;
  /// Takes that message, and returns what to send, even if the peer is being refused.
  Bytes receive(ByteSpan message);
  [[nodiscard]] const std::optional<Error>& refusal() const { return refusal_; }

 private:
  struct Greeting {
    std::array<char, 4> magic = {'S', 'H', 'W', 'R'};
    Release release = Release::ours();
    std::array<std::uint8_t, 32> nonce{};
  };
  enum class Stage : std::uint8_t { Greeting, Proof, Over };

  void check_greeting();
  [[nodiscard]] Bytes proof(Role prover) const;

  Role role_;
  std::string token_;
  Stage stage_ = Stage::Greeting;
  Greeting mine_;
  Greeting theirs_;
  std::optional<Error> refusal_;
};

}  // namespace shardwire::net
