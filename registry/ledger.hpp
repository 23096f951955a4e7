#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "registry/tombstones.hpp"

namespace shardwire::registry {

/// The records that one process answers for, and which of them the registry may lack.
class Ledger {
 public:
  /// For a transaction that was committed at `revision`.
  void note_changes(const Transaction& transaction, std::uint64_t revision);
  void note_reads(const Result& result);
  /// For a transaction that may or may not have arrived, and will not be sent again.
  void note_doubt(const Transaction& transaction, std::uint64_t revision);
  /// For one whose caller takes it as failed, so that whatever it wrote is erased again.
  void note_failure(const Transaction& transaction);
  void doubt_own();
  void doubt_kept();
  void doubt(const std::string& key) { doubted_.insert(key); }

  /// What would settle all doubts.
  [[nodiscard]] Transaction announcement() const;
  void announced() { doubted_.clear(); }
  [[nodiscard]] bool has_own() const { return !own_.empty(); }
  /// Drops its own records that are older than a tombstone, and returns their keys. Tombstones
  /// from after `written_by` do not count.
  std::vector<std::string> bury(std::span<const Record> tombstones, std::uint64_t written_by);

 private:
  void keep_if_newer(const Record& record);
  void keep(const Record& record, std::uint64_t revision);
  void keep_newest(std::vector<const Record*> records, std::size_t count);

  std::map<std::string, Record> own_;   ///< These end with the session.
  std::map<std::string, Record> kept_;  ///< Durable.
  std::size_t kept_after_trimming_ = 0;
  std::set<std::string> doubted_;
};

}  // namespace shardwire::registry
