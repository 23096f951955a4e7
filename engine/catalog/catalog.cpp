#include "engine/catalog/catalog.hpp"

#include <array>
#include <set>
#include <utility>

#include "engine/catalog/key_match.hpp"
#include "engine/records/record_keys.hpp"

namespace shardwire::engine {
namespace {

/// Beyond this many, a client forgets the shares that it has no subscription to. Their names may
/// have ended.
constexpr std::size_t kSharesKept = 64;

}  // namespace

ShareViewPtr Lookup::share_of(const std::string& key) const {
  if (shares.empty()) return nullptr;
  for (const std::string& name : record_keys::ancestors(key)) {
    if (const auto share = shares.find(name); share != shares.end()) return share->second;
  }
  return nullptr;
}

Located Lookup::locate(const std::string& key, RunLayout::EmptyShards empty) const {
  const ShareViewPtr share = share_of(key);
  if (!share) return locate_put(key, puts.at(key));
  const TrainingRun& run = share->run();
  const std::array wanted = {WantedKey{key.substr(run.name.size() + 1)}};
  const std::string source = match_keys(run, wanted, false).front();
  return run.locate(source.empty() ? wanted.front().key : source, empty);
}

Lookup Catalog::find(std::span<const std::string> keys, const Deadline& deadline) {
  std::set<std::string> ancestors;
  for (const std::string& key : keys) {
    record_keys::check(key, "key");
    for (std::string& name : record_keys::ancestors(key)) ancestors.insert(std::move(name));
  }
  const std::set<std::string> distinct(keys.begin(), keys.end());
  return read({distinct.begin(), distinct.end()}, {ancestors.begin(), ancestors.end()}, deadline);
}

ShareViewPtr Catalog::find_share(const std::string& name, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  const auto entry = known_shares_.find(name);
  const ShareViewPtr known = entry != known_shares_.end() ? entry->second : nullptr;
  lock.unlock();
  auto in_step = known ? known->in_step(*directory_, deadline) : std::nullopt;
  if (!in_step) return read({}, {name}, deadline).views.front();
  in_step->record_completion(*directory_, deadline);
  lock.lock();
  return known_shares_[name] = std::make_shared<ShareView>(std::move(*in_step));
}

Hold Catalog::keep(const std::string& name) {
  const std::lock_guard lock(mutex_);
  return on_release([this, entry = kept_.insert(name)] {
    const std::lock_guard relock(mutex_);
    kept_.erase(entry);
  });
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

  const auto read_manifests = [&](auto values) { return manifests_.read(values, deadline); };
  Lookup lookup;
  for (bool stale = true, first = true; stale; first = false) {
    stale = false;
    lookup = {};
    for (const ShareViewPtr& view : views) lookup.reads.push_back(view->changes(epoch));
    for (const std::string& key : keys) lookup.reads.push_back({record_keys::puts_of(key)});
    lookup.seen = directory_->transact({.reads = lookup.reads, .epoch = epoch}, deadline);
    for (std::size_t i = 0; i < views.size(); ++i) {
      auto view = views[i]->updated(lookup.seen, lookup.seen.ranges[i], read_manifests);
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
  for (const ShareViewPtr& view : views) view->record_completion(*directory_, deadline);
  lookup.views = std::move(views);

  lock.lock();
  epoch_ = lookup.seen.epoch;
  for (const std::string& name : share_names) known_shares_.erase(name);
  if (known_shares_.size() >= kept_.size() + kSharesKept) {
    std::erase_if(known_shares_, [&](const auto& known) { return !kept_.contains(known.first); });
  }
  known_shares_.insert(lookup.shares.begin(), lookup.shares.end());
  return lookup;
}

}  // namespace shardwire::engine
