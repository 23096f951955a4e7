#pragma once

#include <map>

#include "registry/etcd/reading.hpp"

namespace shardwire::registry::etcd {

/// Carries out a transaction's conditions, erases and writes, in requests that etcd accepts.
class Writer {
 public:
  Writer(Keyspace& keyspace, Reader& reader) : keyspace_(keyspace), reader_(reader) {}

  struct Outcome {
    bool committed = true;
    std::int64_t revision = 0;  ///< Of its last step; 0 if there was nothing to do.
  };
  Outcome apply(const Transaction& transaction);

 private:
  using Records = std::map<std::string, const Record*>;
  struct Changes {
    std::vector<Txn::Put> pieces;
    std::vector<Txn::Put> puts;
    std::vector<Span> deletes;
    std::map<std::string, Bytes> digests;  ///< Of the long values, by key.
  };

  std::optional<std::vector<Txn::Check>> evaluate(const std::vector<Range>& conditions);
  void restore(const std::vector<const Record*>& records);
  [[nodiscard]] Changes prepare(const std::vector<Range>& erases, const Records& records) const;
  /// The checks guard the first step. Returns the last one's revision, or none if they failed.
  std::optional<std::int64_t> commit(const Changes& changes, std::vector<Txn::Check> checks);

  Keyspace& keyspace_;
  Reader& reader_;
  /// The digests of the long values that this process wrote, by key. It deletes them with their
  /// records; where another process erases the record, they end with the lease.
  std::map<std::string, Bytes> long_values_;
};

}  // namespace shardwire::registry::etcd
