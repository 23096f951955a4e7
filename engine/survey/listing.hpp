#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/records/record_keys.hpp"
#include "engine/records/share_view.hpp"

namespace shardwire::engine {

/// The records of all keys and shares that a prefix concerns, from one request.
class Listing {
 public:
  /// Records by the key or share name that they belong to.
  using Groups = std::map<std::string, registry::RangeResult>;

  /// Reads the puts and shares, and `more` tables as well.
  Listing(registry::Directory& directory, std::string prefix, std::vector<record_keys::Table> more,
          const Deadline& deadline);

  [[nodiscard]] const std::string& prefix() const { return prefix_; }
  [[nodiscard]] const Groups& table(record_keys::Table table) const { return tables_.at(table); }
  [[nodiscard]] const std::map<std::string, ShareView>& shares() const { return shares_; }
  /// Those that start with the prefix, in order.
  [[nodiscard]] std::vector<KeyInfo> keys() const;
  /// Only their names, which takes no memory for each shard.
  [[nodiscard]] std::vector<std::string> readable_keys() const;

 private:
  void each_key(RunLayout::EmptyShards empty,
                const std::function<void(const std::string&, const Located&)>& visit) const;

  Deadline deadline_;
  std::string prefix_;
  std::map<record_keys::Table, Groups> tables_;
  std::map<std::string, ShareView> shares_;
};

}  // namespace shardwire::engine
