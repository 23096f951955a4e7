#pragma once

#include <memory>
#include <set>
#include <string>
#include <unordered_map>

#include "registry/directory.hpp"

namespace shardwire::registry {

/// The embedded registry's contents. It does no I/O and no locking. A read takes time for the
/// records that it returns, and not for the others in its range.
class Store : Immovable {
 public:
  using Writer = std::uint64_t;
  using Keys = std::set<std::string>;

  Store();
  ~Store();

  /// Returns whether the conditions held, and adds the keys it changed to `changed`.
  bool apply(Transaction& transaction, Writer writer, Keys& changed);
  /// Erases what `writer` wrote, and returns those keys.
  Keys forget(Writer writer);

  [[nodiscard]] Result read(const Transaction& transaction) const;
  [[nodiscard]] std::size_t size() const;
  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }
  /// Of the keys and values that `read` would return.
  [[nodiscard]] std::size_t bytes_to_read(const Transaction& transaction) const;
  [[nodiscard]] bool has_changes(const Transaction& transaction) const;
  /// How many records all reads and conditions have looked at.
  [[nodiscard]] std::uint64_t records_visited() const;

 private:
  class Entries;

  /// The revision after which the records of one of its reads are wanted.
  [[nodiscard]] std::uint64_t wanted_after(const Transaction& transaction,
                                           const Range& range) const;
  void erase(const std::string& key);

  std::uint64_t epoch_;
  std::uint64_t revision_;
  std::unique_ptr<Entries> entries_;
  std::unordered_map<Writer, Keys> keys_by_writer_;
};

}  // namespace shardwire::registry
