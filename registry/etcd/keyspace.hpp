#pragma once

#include <optional>
#include <string>

#include "registry/directory.hpp"
#include "registry/etcd/gateway.hpp"
#include "registry/stored_generated.h"

namespace shardwire::registry::etcd {

/// A value longer than this lies apart from its record: etcd loads all values in a range to count.
inline constexpr std::size_t kLongestInlineValue = 1024;
inline constexpr std::size_t kPieceBytes = 256 << 10;

/// One process's session with what lies under a prefix:
///
///   epoch                 stored::Epoch, which the HMACs of records cover
///   sessions/ID           each process's net::Release, on its lease
///   records/KEY           stored::Record, on its writer's lease unless it is durable
///   values/DIGEST/PIECE   a long value
class Keyspace : Immovable {
 public:
  Keyspace(std::string prefix, std::string token, Clock::duration silence_limit);

  /// Returns whether the earlier session survived. Requests that are still on their way to an
  /// earlier gateway can have no effect after this.
  bool attach(std::unique_ptr<Gateway> gateway);
  void detach() { gateway_.reset(); }
  [[nodiscard]] Gateway* gateway() const { return gateway_.get(); }
  /// Renews the lease if that is due, and returns when it next is.
  Clock::time_point keep_alive();
  void leave();

  /// Throws PeerLost if the session has ended, unless checks of the txn's own may have failed.
  TxnResult commit(Txn txn);

  [[nodiscard]] std::uint64_t epoch() const { return epoch_.id; }
  [[nodiscard]] std::int64_t lease() const { return lease_; }
  /// 0 for one from before this epoch.
  [[nodiscard]] std::int64_t etcd_revision(std::uint64_t ours) const {
    return ours > epoch_.base ? static_cast<std::int64_t>(ours - epoch_.base) : 0;
  }
  [[nodiscard]] std::uint64_t our_revision(std::int64_t etcds) const { return epoch_.base + etcds; }

  [[nodiscard]] std::string record_key(const std::string& key) const { return records_ + key; }
  [[nodiscard]] std::string key_in(const std::string& record_key) const;
  [[nodiscard]] Span span(const Range& range) const;
  [[nodiscard]] std::string pieces(ByteSpan digest) const;
  [[nodiscard]] std::string piece(ByteSpan digest, std::size_t index) const;

  [[nodiscard]] Bytes digest(const std::string& key, ByteSpan value) const;
  /// The payload behind its HMAC, as it is stored under `key`.
  [[nodiscard]] std::string seal(const std::string& key, const Bytes& payload) const;
  /// The payload, if the entry was sealed with this token and protocol, for this key and in this
  /// epoch.
  [[nodiscard]] std::optional<Bytes> unseal(const KeyValue& entry) const;

 private:
  [[nodiscard]] Bytes sign(std::string_view purpose, const std::string& key, ByteSpan value) const;
  [[nodiscard]] std::optional<stored::EpochT> read_epoch(const TxnResult& result) const;
  void refuse_if_in_use();

  std::string prefix_;
  std::string records_;
  std::string epoch_key_;
  std::string session_key_;
  std::string token_;
  Clock::duration silence_limit_;

  std::unique_ptr<Gateway> gateway_;
  stored::EpochT epoch_;
  std::int64_t lease_ = 0;
  std::int64_t newest_revision_ = 0;
  std::vector<Txn::Check> fence_;
  Clock::time_point renewal_;
};

}  // namespace shardwire::registry::etcd
