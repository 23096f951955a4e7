#include "transport/region_table.hpp"

#include <algorithm>

#include "net/message.hpp"

namespace shardwire::transport {
namespace {

[[noreturn]] void fail_withdrawn(RegionId id) {
  fail(ErrorCode::VersionRevoked, "memory region {:#x} is no longer published", id);
}

}  // namespace

std::shared_lock<std::shared_mutex> PublishedRegion::hold() const {
  std::shared_lock lock(in_use_);
  if (withdrawn_) fail_withdrawn(id_);
  return lock;
}

void PublishedRegion::add_importer(const std::shared_ptr<net::Connection>& importer) {
  const auto held = hold();
  const std::lock_guard lock(importers_mutex_);
  std::erase_if(importers_, [&](const auto& known) {
    const bool same = !known.owner_before(importer) && !importer.owner_before(known);
    return same || known.expired();
  });
  importers_.push_back(importer);
}

void PublishedRegion::withdraw() {
  {
    const std::unique_lock lock(in_use_);
    withdrawn_ = true;
  }
  for (const auto& importer : importers_) {
    if (const auto connection = importer.lock()) {
      connection->notify(wire::Verb::RegionGone, net::encode(wire::RegionListT{.regions = {id_}}));
    }
  }
}

void RegionTable::publish(std::shared_ptr<PublishedRegion> region) {
  const std::lock_guard lock(mutex_);
  const RegionId id = region->id();
  regions_.emplace(id, std::move(region));
}

void RegionTable::withdraw(RegionId id) {
  std::unique_lock lock(mutex_);
  const auto entry = regions_.extract(id);
  lock.unlock();
  if (entry) entry.mapped()->withdraw();
}

std::shared_ptr<PublishedRegion> RegionTable::find(RegionId id) const {
  const std::lock_guard lock(mutex_);
  const auto entry = regions_.find(id);
  if (entry == regions_.end()) fail_withdrawn(id);
  return entry->second;
}

std::size_t RegionTable::size() const {
  const std::lock_guard lock(mutex_);
  return regions_.size();
}

}  // namespace shardwire::transport
