#include "net/auth/authenticator.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <iterator>
#include <utility>

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "net/auth/token.hpp"

namespace shardwire::net {
namespace {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

constexpr std::size_t kProofBytes = 32;
constexpr std::array<std::uint8_t, 32> kOutOfFilesNonce = {"out of descriptors"};

template <class Value>
void append(Bytes& bytes, const Value& value) {
  const auto* first = reinterpret_cast<const std::uint8_t*>(&value);
  // GCC 12 reports an overflow, which cannot happen, in inserting a range into an empty vector.
  std::copy_n(first, sizeof value, std::back_inserter(bytes));
}

}  // namespace

Bytes sign(const std::string& token, ByteSpan message) {
  Bytes digest(kProofBytes);
  if (HMAC(EVP_sha256(), token.data(), static_cast<int>(token.size()), message.data(),
           message.size(), digest.data(), nullptr) == nullptr) {
    fail(ErrorCode::System, "OpenSSL cannot compute HMAC-SHA256");
  }
  return digest;
}

Authenticator::Authenticator(Role role, std::string token) : role_(role), token_(std::move(token)) {
  fill_random(mine_.nonce);
}

Bytes Authenticator::greeting() const {
  Bytes bytes;
  append(bytes, mine_);
  return bytes;
}

Bytes Authenticator::greeting_out_of_files() {
  Bytes bytes;
  append(bytes, Greeting{.nonce = kOutOfFilesNonce});
  return bytes;
}

bool Authenticator::peer_is_out_of_files() const {
  return theirs_.nonce == kOutOfFilesNonce;
}

std::size_t Authenticator::expected() const {
  if (stage_ == Stage::Over) return 0;
  return stage_ == Stage::Greeting ? sizeof(Greeting) : kProofBytes;
}

Bytes Authenticator::receive(ByteSpan message) {
  if (stage_ == Stage::Greeting) {
    std::memcpy(&theirs_, message.data(), sizeof theirs_);
    check_greeting();
    stage_ = refusal_ ? Stage::Over : Stage::Proof;
    return role_ == Role::Dialer && !refusal_ ? proof(Role::Dialer) : Bytes{};
  }
  stage_ = Stage::Over;
  const Bytes wanted = proof(role_ == Role::Dialer ? Role::Acceptor : Role::Dialer);
  if (CRYPTO_memcmp(wanted.data(), message.data(), kProofBytes) != 0) {
    // The advice reads a file, which a listener must not do for an unauthenticated peer.
    refusal_ = Error(ErrorCode::AuthFailed, role_ == Role::Dialer
                                                ? "the tokens differ: " + advise_on_token(token_)
                                                : "the tokens differ");
  }
  if (role_ == Role::Dialer) return {};
  // Zeros tell the dialer why it is refused, and give it nothing to guess the token from.
  return refusal_ ? Bytes(kProofBytes) : proof(Role::Acceptor);
}

void Authenticator::check_greeting() {
  if (theirs_.magic != mine_.magic) {
    refusal_ = Error(ErrorCode::PeerLost, "what listens there is not shardwire; check the port");
  } else if (auto refusal = theirs_.release.refusal()) {
    refusal_ = std::move(refusal);
  } else if (peer_is_out_of_files()) {
    // PeerLost, so that a replica takes over.
    refusal_ = make_error(ErrorCode::PeerLost, "its process is out of file descriptors: {}",
                          errno_text(EMFILE));
  }
}

Bytes Authenticator::proof(Role prover) const {
  Bytes transcript;
  append(transcript, prover);
  append(transcript, role_ == Role::Dialer ? mine_ : theirs_);
  append(transcript, role_ == Role::Dialer ? theirs_ : mine_);
  return sign(token_, transcript);
}

}  // namespace shardwire::net
