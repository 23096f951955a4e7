#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>

#include "registry/etcd/keyspace.hpp"

namespace shardwire::registry::etcd {

/// Reads ranges as if records without a valid HMAC were not there.
class Reader {
 public:
  /// A record as etcd stores it, without its value if that is long.
  struct Head {
    std::int64_t modified = 0;
    std::optional<stored::RecordT> record;  ///< None if its HMAC is not valid.
  };
  /// A range at one revision.
  struct Listing {
    std::int64_t revision = 0;
    std::map<std::string, Head> heads;  ///< By etcd's key.
    std::size_t unlisted = 0;           ///< Those after the first, for a Range::upper_bound.

    /// The valid record that was changed last.
    [[nodiscard]] const std::pair<const std::string, Head>* newest() const;
  };
  using Listings = std::vector<std::shared_ptr<Listing>>;

  explicit Reader(Keyspace& keyspace) : keyspace_(keyspace) {}

  /// All at `revision`. If that is 0, it is set to the present one.
  Listings list(std::span<const Range> ranges, std::int64_t& revision);
  /// The transaction's reads, at `revision` or else now.
  Result read(const Transaction& transaction, std::int64_t revision);
  void forget();

 private:
  void merge(Listing& listing, const TxnResult::Found& found);
  void remember(const Range& range, const std::shared_ptr<Listing>& listing);
  std::map<Bytes, Bytes> fetch_values(const Transaction& transaction, const Listings& listings,
                                      std::int64_t revision);
  [[nodiscard]] bool is_wanted(const Transaction& transaction, const Range& range,
                               const Head& head) const;
  void ignore(const std::string& key, Head& head);

  Keyspace& keyspace_;
  /// Large ranges by their prefix, so that only their changes need be read and checked again.
  std::map<std::string, std::shared_ptr<Listing>> known_;
  std::size_t known_heads_ = 0;
  /// Records whose long value did not match, by key and revision.
  std::set<std::pair<std::string, std::int64_t>> corrupt_;
  bool warned_ = false;
};

}  // namespace shardwire::registry::etcd
