#include "engine/survey/listing.hpp"

#include <algorithm>
#include <utility>

#include "engine/records/manifest_store.hpp"

namespace shardwire::engine {

Listing::Listing(registry::Directory& directory, std::string prefix,
                 std::vector<record_keys::Table> more, const Deadline& deadline)
    : deadline_(deadline), prefix_(std::move(prefix)) {
  using record_keys::Table;
  if (!prefix_.empty()) record_keys::check(prefix_, "prefix");
  more.insert(more.end(), {Table::Puts, Table::Shares});
  std::vector<registry::Range> reads;
  std::vector<Groups*> read_into;
  for (const Table table : more) {
    reads.push_back({record_keys::starting(table, table == Table::Volumes ? "" : prefix_)});
    if (table != Table::Puts && table != Table::Volumes) {
      for (const std::string& name : record_keys::ancestors(prefix_)) {
        reads.push_back({record_keys::of(table, name)});
      }
    }
    read_into.resize(reads.size(), &tables_[table]);
  }

  registry::Result result = directory.transact({.reads = std::move(reads)}, deadline);
  for (std::size_t i = 0; i < read_into.size(); ++i) {
    for (registry::Record& record : result.ranges.at(i).records) {
      registry::RangeResult& group = (*read_into[i])[record_keys::name_in(record.key)];
      group.records.push_back(std::move(record));
      ++group.count;
    }
  }
  ManifestReader manifests(directory);
  const auto read_manifests = [&](auto values) { return manifests.read(values, deadline); };
  for (const auto& [name, group] : std::exchange(tables_[Table::Shares], {})) {
    shares_.emplace(name, ShareView(name).updated(result, group, read_manifests).value());
  }
}

void Listing::each_key(RunLayout::EmptyShards empty,
                       const std::function<void(const std::string&, const Located&)>& visit) const {
  for (const auto& [key, group] : table(record_keys::Table::Puts)) {
    visit(key, locate_put(key, read_puts(group.records)));
  }
  for (const auto& [name, view] : shares_) {
    for (const std::string& key : view.run().keys()) {
      deadline_.check("listing the keys");
      const std::string full_key = (name + '/').append(key);
      if (full_key.starts_with(prefix_)) visit(full_key, view.run().locate(key, empty));
    }
  }
}

std::vector<KeyInfo> Listing::keys() const {
  std::vector<KeyInfo> listed;
  each_key(RunLayout::EmptyShards::All, [&](const std::string& key, const Located& located) {
    listed.push_back(describe(key, located));
  });
  std::ranges::sort(listed, {}, &KeyInfo::key);
  return listed;
}

std::vector<std::string> Listing::readable_keys() const {
  std::vector<std::string> listed;
  each_key(RunLayout::EmptyShards::Any, [&](const std::string& key, const Located& located) {
    if (!located.problem) listed.push_back(key);
  });
  std::ranges::sort(listed);
  return listed;
}

}  // namespace shardwire::engine
