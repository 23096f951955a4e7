#pragma once

#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "registry/directory.hpp"

namespace shardwire::registry {

/// The embedded registry's contents. It does no I/O and no locking.
class Store {
 public:
  using Writer = std::uint64_t;
  using Keys = std::set<std::string>;

  Store();

  /// Returns whether the conditions held, and adds the keys it changed to `changed`.
  bool apply(Transaction& transaction, Writer writer, Keys& changed);
  /// Erases what `writer` wrote, and returns those keys.
  Keys forget(Writer writer);

  [[nodiscard]] Result read(const Transaction& transaction) const;
  [[nodiscard]] std::size_t size() const { return entries_.size(); }
  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }
  /// Of the keys and values that `read` would return.
  [[nodiscard]] std::size_t bytes_to_read(const Transaction& transaction) const;
  [[nodiscard]] bool has_changes(const Transaction& transaction) const;

 private:
  struct Entry {
    Bytes value;
    std::uint64_t revision = 0;
    std::uint64_t first_revision = 0;  ///< Lower if it was restored.
    Writer writer = 0;                 ///< None if durable.
    Keeper keeper = Keeper::Nobody;
  };

  /// The revision after which the records of one of its reads are wanted.
  [[nodiscard]] std::uint64_t wanted_after(const Transaction& transaction,
                                           const Range& range) const;
  [[nodiscard]] RangeResult read(const Range& range, std::uint64_t after) const;
  void disown(const std::string& key, const Entry& entry);

  std::uint64_t epoch_;
  std::uint64_t revision_;
  std::map<std::string, Entry> entries_;
  std::unordered_map<Writer, Keys> keys_by_writer_;
};

}  // namespace shardwire::registry
