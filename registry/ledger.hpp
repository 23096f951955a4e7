#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "registry/tombstones.hpp"

namespace shardwire::registry {

/// The records that one process must write again if the registry loses them. A key is unconfirmed
/// while the registry may differ from this ledger in it.
class Ledger {
 public:
  /// For a transaction that was committed at `revision`.
  void note_changes(const Transaction& transaction, std::uint64_t revision);
  void note_reads(const Result& result);
  /// For a transaction that may or may not have arrived, and will not be sent again.
  void note_unconfirmed(const Transaction& transaction, std::uint64_t revision);
  /// For one whose caller takes it as failed, so that whatever it wrote is erased again.
  void note_failure(const Transaction& transaction);
  void mark_own_unconfirmed();
  void mark_kept_unconfirmed();
  void mark_unconfirmed(const std::string& key) { unconfirmed_.insert(key); }

  /// The transaction that writes or erases every unconfirmed key.
  [[nodiscard]] Transaction announcement() const;
  void announced() { unconfirmed_.clear(); }
  [[nodiscard]] bool has_own() const { return !own_.empty(); }
  /// Drops its own records that are older than a tombstone, and returns their keys. Tombstones
  /// from after `written_by` do not count.
  std::vector<std::string> apply_tombstones(std::span<const Record> tombstones,
                                            std::uint64_t written_by);

 private:
  void keep_if_newer(const Record& record);
  void keep(const Record& record, std::uint64_t revision);
  void keep_newest(std::vector<const Record*> records, std::size_t count);

  std::map<std::string, Record> own_;   ///< These end with the session.
  std::map<std::string, Record> kept_;  ///< Durable.
  std::size_t kept_after_trimming_ = 0;
  std::set<std::string> unconfirmed_;
};

}  // namespace shardwire::registry
