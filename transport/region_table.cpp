#include "transport/region_table.hpp"

#include <algorithm>

#include "core/log.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::transport {
namespace {

constexpr Seconds kRecallTimeout{5};

[[noreturn]] void fail_withdrawn(RegionId id) {
  fail(ErrorCode::VersionRevoked, "memory region {:#x} is no longer published", id);
}

}  // namespace

// This counts and then reads the flag, and `withdraw` does the reverse. So one sees the other.
PublishedRegion::Use PublishedRegion::hold() const {
  ++uses_;
  Use use(this);
  if (withdrawn_) fail_withdrawn(id_);
  return use;
}

void PublishedRegion::EndUse::operator()(const PublishedRegion* region) const {
  if (--region->uses_ > 0 || !region->withdrawn_) return;
  const std::lock_guard lock(region->unused_mutex_);
  region->unused_.notify_all();
}

bool PublishedRegion::may_be_lent() const {
  return std::ranges::any_of(descriptions_, [](const auto& entry) { return entry.second.lent; });
}

void PublishedRegion::add_importer(const std::shared_ptr<net::Connection>& importer, bool lent,
                                   const ReleaseSignal& channels) {
  const auto held = hold();
  const std::lock_guard lock(importers_mutex_);
  std::erase_if(importers_, [&](const Importer& known) {
    const bool same =
        !known.connection.owner_before(importer) && !importer.owner_before(known.connection);
    lent = lent || (same && known.lent);
    return same || known.connection.expired();
  });
  importers_.push_back({importer, lent, channels});
}

void PublishedRegion::withdraw() {
  withdrawn_ = true;
  {
    std::unique_lock lock(unused_mutex_);
    unused_.wait(lock, [this] { return uses_ == 0; });
  }
  const Bytes notice = net::encode(wire::RegionListT{.regions = {id_}});
  std::vector<std::pair<std::shared_ptr<net::Connection>, ReleaseSignal>> borrowers;
  for (const Importer& importer : importers_) {
    const auto connection = importer.connection.lock();
    if (!connection) continue;
    if (!importer.lent) {
      connection->notify(wire::Verb::RegionGone, notice);
      continue;
    }
    const ReleaseSignal& returned = borrowers.emplace_back(connection, ReleaseSignal()).second;
    connection->call(wire::Verb::RegionGone, notice,
                     [hold = returned.hold()](const net::Reply&) {});
  }
  if (borrowers.empty()) return;
  const InterruptScope uninterruptible([] { return false; });
  const Deadline deadline(kRecallTimeout);
  for (const auto& [connection, returned] : borrowers) {
    if (returned.try_wait(deadline)) continue;
    log(LogLevel::Warning, "disconnecting a reader that does not let go of withdrawn memory");
    connection->close();
  }
  // Another thread may be ending the connection, or be in one of its requests.
  for (const Importer& importer : importers_) {
    const auto connection = importer.connection.lock();
    if (!importer.lent || (connection && !connection->closed())) continue;
    while (!importer.channels.try_wait(Deadline(kRecallTimeout))) {
      log(LogLevel::Warning, "still waiting for a transport to shut a reader out");
    }
  }
}

void RegionTable::publish(std::shared_ptr<PublishedRegion> region) {
  const std::lock_guard lock(mutex_);
  if (region->may_be_lent() || region->memory().device.is_gpu()) lends_ = true;
  const RegionId id = region->id();
  regions_.emplace(id, std::move(region));
}

void RegionTable::withdraw(RegionId id) {
  std::unique_lock lock(mutex_);
  const auto entry = regions_.extract(id);
  lock.unlock();
  if (entry) entry.mapped()->withdraw();
}

void RegionTable::recall_loans() {
  std::vector<RegionId> lent;
  std::unique_lock lock(mutex_);
  for (const auto& [id, region] : regions_) {
    if (region->may_be_lent()) lent.push_back(id);
  }
  lock.unlock();
  for (const RegionId id : lent) withdraw(id);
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
