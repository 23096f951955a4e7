#include "engine/catalog.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "engine/names.hpp"

namespace shardwire::engine {
namespace {

/// Records by the key or share name that they belong to.
using Groups = std::map<std::string, registry::RangeResult>;

void add_to_groups(Groups& groups, registry::RangeResult& range) {
  for (registry::Record& record : range.records) {
    registry::RangeResult& group = groups[names::name_in(record.key)];
    group.records.push_back(std::move(record));
    ++group.count;
  }
}

}  // namespace

ShareViewPtr Lookup::share_of(const std::string& key) const {
  if (shares.empty()) return nullptr;
  for (const std::string& name : names::ancestors(key)) {
    if (const auto share = shares.find(name); share != shares.end()) return share->second;
  }
  return nullptr;
}

Located Lookup::locate(const std::string& key) const {
  const ShareViewPtr share = share_of(key);
  if (!share) return locate_put(key, puts.at(key));
  return share->run().locate(key.substr(share->run().name.size() + 1));
}

Lookup Catalog::find(std::span<const std::string> keys, const Deadline& deadline) {
  std::set<std::string> ancestors;
  for (const std::string& key : keys) {
    names::check(key, "key");
    for (std::string& name : names::ancestors(key)) ancestors.insert(std::move(name));
  }
  const std::set<std::string> distinct(keys.begin(), keys.end());
  return read({distinct.begin(), distinct.end()}, {ancestors.begin(), ancestors.end()}, deadline);
}

ShareViewPtr Catalog::find_share(const std::string& name, const Deadline& deadline) {
  const Lookup lookup = read({}, {name}, deadline);
  if (!lookup.shares.empty()) return lookup.shares.begin()->second;
  return std::make_shared<ShareView>(ShareView(name).updated(lookup.seen, {}).value());
}

Lookup Catalog::read(const std::vector<std::string>& keys,
                     const std::vector<std::string>& share_names, const Deadline& deadline) {
  std::vector<ShareViewPtr> views;
  std::unique_lock lock(mutex_);
  const std::uint64_t epoch = epoch_;
  for (const std::string& name : share_names) {
    const auto known = known_shares_.find(name);
    views.push_back(known != known_shares_.end() ? known->second
                                                 : std::make_shared<ShareView>(name));
  }
  lock.unlock();

  Lookup lookup;
  for (bool stale = true, first = true; stale; first = false) {
    stale = false;
    lookup = {};
    for (const ShareViewPtr& view : views) lookup.reads.push_back(view->changes(epoch));
    for (const std::string& key : keys) lookup.reads.push_back({names::puts_of(key)});
    lookup.seen = directory_->transact({.reads = lookup.reads, .epoch = epoch}, deadline);
    for (std::size_t i = 0; i < views.size(); ++i) {
      auto view = views[i]->updated(lookup.seen, lookup.seen.ranges[i]);
      stale = stale || !view;
      if (!view && first && lookup.seen.epoch == epoch) {
        view = views[i]->without_departed(*directory_, deadline);
      }
      views[i] = std::make_shared<ShareView>(view ? std::move(*view) : ShareView(share_names[i]));
      if (!views[i]->empty()) lookup.shares.emplace(share_names[i], views[i]);
    }
  }
  for (std::size_t i = 0; i < keys.size(); ++i) {
    lookup.puts.emplace(keys[i], read_puts(lookup.seen.ranges[views.size() + i].records));
  }
  for (registry::RangeResult& range : lookup.seen.ranges) range.records = {};

  lock.lock();
  epoch_ = lookup.seen.epoch;
  for (const std::string& name : share_names) known_shares_.erase(name);
  known_shares_.insert(lookup.shares.begin(), lookup.shares.end());
  return lookup;
}

std::vector<KeyInfo> Catalog::list(const std::string& prefix, const Deadline& deadline) {
  if (!prefix.empty()) names::check(prefix, "prefix");
  std::vector<registry::Range> reads = {{names::puts_starting(prefix)},
                                        {names::shares_starting(prefix)}};
  for (const std::string& name : names::ancestors(prefix)) reads.push_back({names::share(name)});
  registry::Result result = directory_->transact({.reads = std::move(reads)}, deadline);
  Groups puts;
  Groups shares;
  for (std::size_t i = 0; i < result.ranges.size(); ++i) {
    add_to_groups(i == 0 ? puts : shares, result.ranges[i]);
  }

  std::vector<KeyInfo> listed;
  for (const auto& [key, group] : puts) {
    listed.push_back(describe(key, locate_put(key, read_puts(group.records))));
  }
  for (const auto& [name, group] : shares) {
    const ShareView view = ShareView(name).updated(result, group).value();
    for (const std::string& key : view.run().keys()) {
      const std::string full_key = (name + '/').append(key);
      if (full_key.starts_with(prefix))
        listed.push_back(describe(full_key, view.run().locate(key)));
    }
  }
  std::ranges::sort(listed, {}, &KeyInfo::key);
  return listed;
}

}  // namespace shardwire::engine
