#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "registry/etcd/http.hpp"

namespace shardwire::registry::etcd {

// etcd's defaults are 128 operations and 1.5 MiB a request.
inline constexpr std::size_t kMaxOperations = 128;
inline constexpr std::size_t kMaxRequestBytes = 1 << 20;

/// The keys from `first` up to, but without, `end`.
struct Span {
  std::string first;
  std::string end;

  static Span of_key(const std::string& key) { return {key, key + '\0'}; }
  static Span of_prefix(const std::string& prefix);
};

struct KeyValue {
  std::string key;
  std::string value;
  std::int64_t modified = 0;
};

/// etcd's Txn: if all checks hold, the rest happens as one.
struct Txn {
  /// All keys in the span were last changed at `modified`, or else before it. No key counts as 0.
  struct Check {
    Span span;
    std::int64_t modified = 0;
    bool before = false;
  };
  struct Put {
    std::string key;
    std::string value;
    std::int64_t lease = 0;
  };
  struct Get {
    Span span;
    std::int64_t at = 0;  ///< 0 for the present.
    std::int64_t modified_since = 0;
    bool first_only = false;
  };

  std::vector<Check> checks;
  std::vector<Put> puts;
  std::vector<Span> deletes;
  std::vector<Get> gets;
};

struct TxnResult {
  struct Found {
    std::vector<KeyValue> entries;
    std::size_t count = 0;  ///< Of all in the span, whether or not they were asked for.
  };

  bool succeeded = false;
  std::int64_t revision = 0;
  std::vector<Found> found;
};

/// One member's v3 API, through its JSON gateway. PeerLost means that another try may succeed.
class Gateway : Immovable {
 public:
  Gateway(Target target, const Credentials& credentials);

  TxnResult commit(const Txn& txn);
  std::int64_t grant_lease(Clock::duration lifetime);
  /// Returns whether the lease still exists.
  bool renew_lease(std::int64_t lease);
  void revoke_lease(std::int64_t lease);
  /// A connection that `has_more` once a key in the span has changed.
  std::unique_ptr<Http> watch(const Span& span);
  [[nodiscard]] std::string local_host() const;

 private:
  Target target_;
  Http http_;
  std::string headers_;
};

}  // namespace shardwire::registry::etcd
