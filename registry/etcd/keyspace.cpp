#include "registry/etcd/keyspace.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/crypto.h>

#include "core/random.hpp"
#include "net/auth/authenticator.hpp"
#include "net/auth/token.hpp"
#include "net/rpc/message.hpp"
#include "registry/backend.hpp"
#include "registry/revision.hpp"

namespace shardwire::registry::etcd {
namespace {

constexpr std::size_t kSealBytes = 32;

/// The Release stored in a session whose HMAC we cannot check. It is used only to word the error.
net::Release release_in(const std::string& session) {
  if (session.size() == kSealBytes) return {.protocol = 1, .minor = 1};  // 0.1 stores none.
  net::Release release = net::Release::ours();
  if (session.size() >= kSealBytes + sizeof release) {
    std::memcpy(&release, &session[kSealBytes], sizeof release);
  }
  return release;
}

}  // namespace

Keyspace::Keyspace(std::string prefix, std::string token, Clock::duration silence_limit)
    : prefix_(std::move(prefix)),
      records_(prefix_ + "records/"),
      epoch_key_(prefix_ + "epoch"),
      session_key_(fmt::format("{}sessions/{:016x}", prefix_, random_id())),
      token_(std::move(token)),
      silence_limit_(silence_limit) {}

bool Keyspace::attach(std::unique_ptr<Gateway> gateway) {
  gateway_ = std::move(gateway);
  const Span epoch_span = Span::of_key(epoch_key_);
  const Span session_span = Span::of_key(session_key_);
  while (true) {
    const TxnResult found = gateway_->commit({.gets = {{epoch_span}, {session_span}}});
    const auto& entries = found.found.at(0).entries;
    const std::int64_t modified = entries.empty() ? 0 : entries.front().modified;
    const std::optional<stored::EpochT> epoch = read_epoch(found);
    if (!epoch && !entries.empty() && !unseal(entries.front())) refuse_if_in_use();
    const bool lease_lives = lease_ != 0 && gateway_->renew_lease(lease_);
    if (!lease_lives) lease_ = gateway_->grant_lease(silence_limit_);
    renewal_ = Clock::now() + silence_limit_ / kHeartbeatsPerSilenceLimit;
    const bool resumed =
        lease_lives && epoch && epoch->id == epoch_.id && found.found.at(1).count != 0;

    Txn entering{.checks = {{epoch_span, modified}}};
    if (epoch) {
      epoch_ = *epoch;
    } else {
      const std::uint64_t base = std::max(first_revision(), our_revision(newest_revision_));
      epoch_ = {.id = random_id(), .base = base};
      entering.puts = {{epoch_key_, seal(epoch_key_, net::encode(epoch_))}};
      entering.deletes = {Span::of_prefix(records_), Span::of_prefix(prefix_ + "values/")};
    }
    newest_revision_ = found.revision;
    // An answer may get lost, and only one that came says whether records must be announced.
    const std::int64_t lease = std::exchange(lease_, resumed ? lease_ : 0);
    const auto release = std::bit_cast<std::array<std::uint8_t, 4>>(net::Release::ours());
    entering.puts.push_back(
        {session_key_, seal(session_key_, {release.begin(), release.end()}), lease});
    const TxnResult entered = gateway_->commit(entering);
    if (!entered.succeeded) continue;
    lease_ = lease;
    fence_ = {{epoch_span, epoch ? modified : entered.revision}, {session_span, entered.revision}};
    return resumed;
  }
}

std::optional<stored::EpochT> Keyspace::read_epoch(const TxnResult& result) const {
  const auto& entries = result.found.at(0).entries;
  const std::optional<Bytes> payload = entries.empty() ? std::nullopt : unseal(entries.front());
  if (!payload) return {};
  const auto epoch = net::decode<stored::EpochT>(*payload);
  const bool restored_from_a_backup = epoch.id == epoch_.id && result.revision < newest_revision_;
  return restored_from_a_backup ? std::nullopt : std::optional(epoch);
}

/// What another token or release has left behind is taken over, but not from living processes.
void Keyspace::refuse_if_in_use() {
  const TxnResult result = gateway_->commit({.gets = {{Span::of_prefix(prefix_ + "sessions/")}}});
  const auto& sessions = result.found.at(0).entries;
  const auto is_ours = [this](const KeyValue& entry) { return unseal(entry).has_value(); };
  if (sessions.empty() || std::ranges::any_of(sessions, is_ours)) return;
  if (const auto refusal = release_in(sessions.front().value).refusal()) {
    throw in_context(fmt::format("another process uses '{}'", prefix_), *refusal);
  }
  fail(ErrorCode::AuthFailed,
       "'{}' is in use with another token, so use another prefix or agree on one: {}", prefix_,
       net::advise_on_token(token_));
}

Clock::time_point Keyspace::keep_alive() {
  if (Clock::now() < renewal_) return renewal_;
  if (!gateway_->renew_lease(lease_)) fail(ErrorCode::PeerLost, "our lease has expired");
  renewal_ = Clock::now() + silence_limit_ / kHeartbeatsPerSilenceLimit;
  return renewal_;
}

void Keyspace::leave() {
  if (gateway_ && lease_ != 0) gateway_->revoke_lease(lease_);
}

TxnResult Keyspace::commit(Txn txn) {
  keep_alive();
  const bool conditional = !txn.checks.empty();
  txn.checks.insert(txn.checks.end(), fence_.begin(), fence_.end());
  TxnResult result = gateway_->commit(txn);
  if (!result.succeeded && !conditional) fail(ErrorCode::PeerLost, "our session has ended");
  newest_revision_ = result.revision;
  return result;
}

std::string Keyspace::key_in(const std::string& record_key) const {
  return record_key.substr(records_.size());
}

Span Keyspace::span(const Range& range) const {
  return (range.prefix ? Span::of_prefix : Span::of_key)(record_key(range.key));
}

std::string Keyspace::pieces(ByteSpan digest) const {
  return fmt::format("{}values/{:02x}/", prefix_, fmt::join(digest, ""));
}

std::string Keyspace::piece(ByteSpan digest, std::size_t index) const {
  return pieces(digest) + std::to_string(index);
}

Bytes Keyspace::sign(std::string_view purpose, const std::string& key, ByteSpan value) const {
  const std::uint64_t epoch = key.starts_with(records_) ? epoch_.id : 0;
  const std::string context =
      fmt::format("shardwire etcd {} {} {} {} {}", net::kProtocol, purpose, epoch, key.size(), key);
  Bytes message(context.begin(), context.end());
  message.insert(message.end(), value.begin(), value.end());
  return net::sign(token_, message);
}

Bytes Keyspace::digest(const std::string& key, ByteSpan value) const {
  return sign("value", key, value);
}

std::string Keyspace::seal(const std::string& key, const Bytes& payload) const {
  const Bytes seal = sign("seal", key, payload);
  return std::string(seal.begin(), seal.end()).append(payload.begin(), payload.end());
}

std::optional<Bytes> Keyspace::unseal(const KeyValue& entry) const {
  if (entry.value.size() < kSealBytes) return {};
  Bytes payload(entry.value.begin() + kSealBytes, entry.value.end());
  const Bytes wanted = sign("seal", entry.key, payload);
  if (CRYPTO_memcmp(wanted.data(), entry.value.data(), kSealBytes) != 0) return {};
  return payload;
}

}  // namespace shardwire::registry::etcd
