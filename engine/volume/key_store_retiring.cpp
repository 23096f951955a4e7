// KeyStore: the end of puts that are superseded or deleted.
#include <algorithm>
#include <utility>

#include "datapath/peers/requests.hpp"
#include "engine/records/put_version.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/volume/key_store.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kNoticeLimit{1};
constexpr Seconds kLongSilence{5};
constexpr std::string_view kAwaitingReaders =
    "waiting for readers of the memory that this put has replaced";

/// Unlike other requests, this does not dial again an owner that has long been silent since it was
/// first dialled: that one is frozen, and would cost the put a second time limit.
void ask_to_withdraw(datapath::DataPath& data_path, datapath::Requests& requests,
                     const datapath::PeerAddress& address, const wire::WithdrawT& request) {
  const auto owner = data_path.peer(address);
  // The reply to `request` waits for readers, but that to a ping comes at once.
  if (!owner->was_reached()) owner->ping();
  requests.send({.peer = owner,
                 .verb = wire::Verb::Withdraw,
                 .body = net::encode(request),
                 .reconnect = [&data_path, owner, frozen_at = Clock::now() + kLongSilence] {
                   const bool frozen = !owner->was_reached() && Clock::now() > frozen_at;
                   return frozen ? nullptr : data_path.peer(owner->address());
                 }});
}

}  // namespace

/// The put that completes a version is the one that sees it complete, so it ends the older ones.
void KeyStore::sweep(const Existing& existing, const ReleaseSignal& released,
                     const Deadline& deadline) {
  struct Notice {
    datapath::PeerAddress owner;
    wire::WithdrawT request{.superseded = true};
    bool in_place = false;
  };
  std::map<VolumeId, Notice> notices;
  std::vector<registry::Range> copies_of_others;
  for (const auto& [key, known] : existing) {
    const std::vector<ManifestPtr>& puts = known.manifests();
    const std::vector<ManifestPtr> superseded = superseded_puts(key, puts);
    if (superseded.empty()) continue;
    const PutVersion complete = puts[puts.size() - superseded.size() - 1]->version;
    for (std::string& tally : known.tallies_below(complete)) {
      copies_of_others.push_back({std::move(tally), false});
    }
    for (const ManifestPtr& put : superseded) {
      Notice& notice = notices[put->owner.id];
      notice.owner = put->owner;
      notice.request.publications.push_back(put->publication());
      notice.in_place = notice.in_place || put->in_place;
      if (put->in_place || put->owner.id == data_path_.address().id) continue;
      copies_of_others.push_back({record_keys::put(key, put->publication()), false});
    }
  }
  if (const auto own = notices.extract(data_path_.address().id)) {
    withdraw(own.mapped().request.publications, true, released.hold());
  }
  datapath::Requests of_copies(data_path_);
  datapath::Requests in_place(data_path_);
  for (const auto& [id, notice] : notices) {
    ask_to_withdraw(data_path_, notice.in_place ? in_place : of_copies, notice.owner,
                    notice.request);
  }
  // An owner of copies that does not answer loses its records, so that it holds up one put only.
  if (!of_copies.try_wait(kNoticeLimit, deadline)) {
    directory_.post({.erases = std::move(copies_of_others)});
  }
  // Once this put returns, the other owner's caller may reuse what it had put in place.
  if (!in_place.try_wait(Seconds::max(), deadline)) deadline.fail_timeout(kAwaitingReaders);
  released.wait(deadline, kAwaitingReaders);
}

std::vector<registry::Range> KeyStore::retire(std::span<const PublicationId> publications,
                                              const LeaseTable::Withdrawal& withdrawal) {
  std::vector<registry::Range> records;
  std::vector<PublicationId> in_place;
  std::vector<PublicationId> copied;
  std::vector<std::shared_ptr<Stored>> awaited;  // They must not be destroyed under the mutex.
  std::unique_lock lock(mutex_);
  std::erase_if(draining_, [](const auto& entry) { return entry.second.expired(); });
  for (const PublicationId id : publications) {
    if (const auto entry = stored_.extract(id)) {
      const HeldShard& shard = entry.mapped()->shard;
      held_.remove(shard);
      records.push_back({record_keys::put(shard.key, id), false});
      (shard.in_place ? in_place : copied).push_back(id);
      if (shard.in_place) draining_.emplace(id, entry.mapped());
    } else if (const auto draining = draining_.find(id); draining != draining_.end()) {
      // Whoever asks a second time waits for the readers too.
      const auto& stored = awaited.emplace_back(draining->second.lock());
      if (stored) stored->until_released.push_back(withdrawal.until_released);
    }
  }
  lock.unlock();
  // Nobody waits for a copy's readers. The caller's memory may have changed, so no new ones come.
  if (!copied.empty()) {
    const auto whole_read = checked_duration(kDefaultTimeout, "timeout");
    leases_.withdraw(copied,
                     {std::max<std::optional<Clock::duration>>(withdrawal.patience, whole_read),
                      withdrawal.superseded});
  }
  if (!in_place.empty()) {
    leases_.withdraw(in_place, {withdrawal.patience, false, withdrawal.until_released});
  }
  return records;
}

void KeyStore::withdraw(std::span<const PublicationId> publications, bool superseded,
                        const Hold& until_gone) {
  auto records = retire(publications, {patience_, superseded, until_gone});
  if (records.empty()) return;
  // No reader chooses a superseded version, so its record may go in its own time.
  unlist(std::move(records), superseded ? nullptr : until_gone);
}

void KeyStore::unlist(std::vector<registry::Range> records, const Hold& until_erased) {
  registry::Transaction transaction{.erases = std::move(records)};
  const std::lock_guard lock(mutex_);
  held_.take_tallies(transaction);
  directory_.submit(std::move(transaction), [until_erased](const auto&, const auto&) {});
}

void KeyStore::withdraw_key(const std::string& key, std::uint64_t revision) {
  std::unique_lock lock(mutex_);
  const std::vector<PublicationId> deleted = held_.put_before(key, revision);
  lock.unlock();
  withdraw(deleted, false, {});
}

void KeyStore::clear() {
  std::unique_lock lock(mutex_);
  held_ = {};
  const auto dropped = std::exchange(stored_, {});
  lock.unlock();
}

}  // namespace shardwire::engine
