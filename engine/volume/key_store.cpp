#include "engine/volume/key_store.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/concurrency/release_signal.hpp"
#include "core/random.hpp"
#include "datapath/peers/requests.hpp"
#include "engine/memory/views.hpp"
#include "engine/records/put_version.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records_generated.h"
#include "gpu/gather.hpp"
#include "gpu/streams.hpp"
#include "layout/copies.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kNoticeLimit{1};
constexpr Seconds kLongSilence{5};
constexpr std::string_view kAwaitingReaders =
    "waiting for readers of the memory that this put has replaced";

bool is_plain(const Part& part) {
  return std::holds_alternative<Whole>(part.slice);
}

bool same_bytes(const layout::Footprint& left, const layout::Footprint& right) {
  return gpu::equal_anywhere(
      layout::copy_between(left.shape, left.element_size, left.strides, right.strides),
      std::bit_cast<const std::byte*>(left.address),
      std::bit_cast<const std::byte*>(right.address));
}

void check_shard_count(const std::string& key, std::size_t shards) {
  if (shards <= kMaxShardsPerKey) return;
  fail(ErrorCode::LimitExceeded,
       "'{:.200}' may have {} shards; put larger ones, or delete it first", key, kMaxShardsPerKey);
}

/// Refuses two parts of a batch that could not both be right.
void check_together(const Part& earlier, const Form& earlier_form, const Part& part,
                    const Form& form) {
  if (earlier_form.type != form.type) {
    invalid("the batch has '{}' as {} and as {}", part.key, to_string(earlier_form.type),
            to_string(form.type));
  }
  const bool same_slice =
      earlier_form.shard.selection == form.shard.selection && part.tensor.num_elements() > 0;
  if (is_plain(earlier) || is_plain(part) || same_slice) {
    invalid("the batch has {} of '{}' twice", layout::to_string(form.shard.selection), part.key);
  }
}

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

KeyStore::KeyStore(datapath::DataPath& data_path, registry::Directory& directory,
                   LeaseTable& leases, Clock::duration patience)
    : data_path_(data_path), directory_(directory), leases_(leases), patience_(patience) {
  // These were deleted while the registry did not list this volume.
  directory.when_forbidden([this](const std::vector<std::string>& record_keys) {
    std::vector<PublicationId> deleted(record_keys.size());
    std::ranges::transform(record_keys, deleted.begin(), record_keys::publication_in);
    withdraw(deleted, false, {});
  });
}

void KeyStore::put(std::span<const Part> parts, std::size_t byte_values, const PutOptions& options,
                   const Deadline& deadline) {
  std::unordered_map<std::string_view, std::size_t> shards;
  for (const Part& part : parts) check_shard_count(part.key, ++shards[part.key]);
  std::vector<Put> puts;
  std::unordered_map<std::string_view, std::vector<std::size_t>> by_key;
  for (const Part& part : parts) {
    const bool bytes = puts.size() >= parts.size() - byte_values;
    CheckedPart checked = check_part(part, bytes ? ValueKind::Bytes : ValueKind::Tensor);
    for (const std::size_t i : by_key[part.key]) {
      check_together(*puts[i].part, puts[i].checked.form, part, checked.form);
    }
    by_key[part.key].push_back(puts.size());
    puts.push_back({&part,
                    std::move(checked),
                    {.id = ManifestId{random_id()}, .owner = data_path_.address()}});
  }
  if (puts.empty()) return;
  gpu::await_streams(gpus_of(parts), options.streams, deadline);

  std::uint64_t revision = 0;
  const Existing existing = look_up(puts, revision, deadline);
  for (Put& put : puts) {
    check_shard_count(put.part->key, existing.at(put.part->key).size() + shards.at(put.part->key));
    put.manifest.put_at = revision;
    put.manifest.version =
        choose_put_version(put.part->key, put.checked.form.type, is_plain(*put.part),
                           options.version, existing.at(put.part->key), revision);
  }
  std::vector<PublicationId> moved;
  std::erase_if(puts, [&](const Put& put) {
    const ManifestPtr earlier =
        repeated(put, existing.at(put.part->key), options.version.has_value());
    if (!earlier) return false;
    // The earlier put serves on, unless that would tie the key to memory which this one lets go.
    const auto stored = find(earlier->publication());
    const bool serves_on =
        stored && (!stored->in_place || (!options.copy && stored->view == put.checked.view));
    if (!serves_on) moved.push_back(earlier->publication());
    return serves_on;
  });
  store(puts, options.copy);
  for (Put& put : puts) {
    put.guard = guard(put);
    if (put.guard->can_change()) put.guard->record();
    if (options.digest) put.guard->digests().record_all();
  }
  const Existing announced = announce(puts, overwritten(puts, existing), deadline);
  const ReleaseSignal released;
  withdraw(moved, true, released.hold());
  sweep(announced, released, deadline);
  released.wait(deadline, kAwaitingReaders);
}

KeyStore::Existing KeyStore::look_up(std::span<const Put> puts, std::uint64_t& revision,
                                     const Deadline& deadline) {
  Existing existing;
  std::map<std::string, std::string> key_by_ancestor;
  for (const Put& put : puts) {
    existing.try_emplace(put.part->key);
    for (std::string& name : record_keys::ancestors(put.part->key)) {
      key_by_ancestor.try_emplace(std::move(name), put.part->key);
    }
  }
  std::vector<registry::Range> reads;
  for (const auto& [key, manifests] : existing) reads.push_back({record_keys::puts_of(key)});
  for (const auto& [name, key] : key_by_ancestor) {
    reads.push_back({.key = record_keys::members(name), .count_only = true});
  }
  const registry::Result result = directory_.transact({.reads = std::move(reads)}, deadline);
  revision = result.revision;
  auto range = result.ranges.begin();
  for (auto& [key, manifests] : existing) manifests = read_puts((range++)->records);
  for (const auto& [name, key] : key_by_ancestor) {
    if ((range++)->count > 0) invalid("cannot put '{}': the name '{}' is shared", key, name);
  }
  return existing;
}

std::shared_ptr<KeyStore::Stored> KeyStore::find(PublicationId publication) {
  const std::lock_guard lock(mutex_);
  const auto entry = stored_.find(publication);
  return entry != stored_.end() ? entry->second : nullptr;
}

/// The put of the same shard and version that this volume holds, if any. Refuses one that differs.
ManifestPtr KeyStore::repeated(const Put& put, const std::vector<ManifestPtr>& existing,
                               bool versioned) {
  if (put.manifest.version.serial != 0) return nullptr;
  const layout::Selection& selection = put.checked.form.shard.selection;
  for (const ManifestPtr& earlier : existing) {
    if (earlier->version != put.manifest.version || earlier->form(0).shard.selection != selection) {
      continue;
    }
    const auto stored = find(earlier->publication());
    if (!stored) continue;
    if (put.part->tensor.num_elements() == 0) return earlier;
    if (!versioned) {
      invalid("{} of '{}' was put before, so it needs a version above 0",
              layout::to_string(selection), put.part->key);
    }
    if (!same_bytes(put.checked.view, stored->view)) {
      invalid("version {} of '{}' was put before with other contents; use a higher version",
              put.manifest.version.number, put.part->key);
    }
    return earlier;
  }
  return nullptr;
}

void KeyStore::store(std::span<Put> puts, bool copy) {
  std::vector<layout::Footprint> views;
  for (const Put& put : puts) views.push_back(put.checked.view);
  const std::vector<std::size_t> aliases = find_aliases(views);
  // Nothing keeps a byte value's memory alive, so it is always copied.
  const auto in_place = [&](const Put& put) {
    return !copy && put.checked.form.type.kind == ValueKind::Tensor;
  };
  for (std::size_t i = 0; i < puts.size(); ++i) {
    if (!in_place(puts[i])) views[i] = no_view();
  }
  std::vector<Registered> places = register_views(data_path_, views, datapath::Access::Published);

  std::vector<Snapshot> snapshots;
  for (std::size_t i = 0; i < puts.size(); ++i) {
    Put& put = puts[i];
    const Form& form = put.checked.form;
    put.stored = std::make_shared<Stored>(
        Stored{.record_key = record_keys::put(put.part->key, put.manifest.publication()),
               .put_at = put.manifest.put_at,
               .view = put.checked.view,
               .in_place = in_place(put)});
    if (put.stored->in_place) {
      put.stored->keep_alive = put.part->tensor.owner;
    } else if (const std::int64_t size = put.checked.store_as(form.type.dtype); size > 0) {
      // Tied weights are stored once.
      if (aliases[i] != i && !puts[aliases[i]].stored->in_place &&
          puts[aliases[i]].checked.form.shard.strides == form.shard.strides) {
        places[i] = places[aliases[i]];
      } else {
        const datapath::Block block =
            data_path_.volume_memory(device_of(put.checked.view)).allocate(size);
        places[i] = {block.region, block.offset};
        snapshots.push_back({&put.checked.view, form.type.dtype, &form, block.data()});
      }
      put.stored->view.address =
          std::bit_cast<std::int64_t>(places[i].region->data() + places[i].offset);
      put.stored->view.strides = form.shard.strides;
    }
    put.stored->region = places[i].region;
    put.manifest.in_place = put.stored->in_place;
    put.manifest.fill(std::array{Manifest::Shard{put.part->key, &put.checked.form}},
                      {{places[i].region ? places[i].region->id() : 0, places[i].offset}});
  }
  take_snapshots(snapshots, *data_path_.network().reactor);
}

std::shared_ptr<WriteGuard> KeyStore::guard(const Put& put) const {
  const datapath::Region* region = put.stored->region.get();
  const bool tracked = put.stored->in_place && put.part->tensor.tracking.storage != nullptr;
  const std::array in_place = {TrackedParts::InPlace{0, &put.part->tensor}};
  return std::make_shared<WriteGuard>(WriteGuard::Subject{
      .sampler = std::make_shared<Sampler>(put.manifest, 0, std::span(&region, 1)),
      .digests = std::make_shared<PublicationDigests>(std::make_shared<Manifest>(put.manifest), 0,
                                                      *data_path_.transports()),
      .in_place = tracked ? std::make_shared<TrackedParts>(in_place) : nullptr,
      .scope = WriteGuard::Scope::Storage,
      .consequence = {ErrorCode::VerifyFailed,
                      "after it was put with copy=False; put it again, or let put copy it"}});
}

/// Earlier versions that lie in the very memory being put again, and so no longer exist.
std::vector<PublicationId> KeyStore::overwritten(std::span<const Put> puts,
                                                 const Existing& existing) {
  std::vector<PublicationId> lost;
  for (const Put& put : puts) {
    for (const ManifestPtr& earlier : existing.at(put.part->key)) {
      const auto stored = find(earlier->publication());
      const bool other_version =
          put.manifest.version.serial != 0 || earlier->version != put.manifest.version;
      if (stored && stored->in_place && other_version &&
          layout::find_overlap(std::array{stored->view, put.checked.view})) {
        lost.push_back(earlier->publication());
      }
    }
  }
  return lost;
}

KeyStore::Existing KeyStore::announce(std::span<Put> puts,
                                      const std::vector<PublicationId>& overwritten,
                                      const Deadline& deadline) {
  record::ManifestT contact;
  contact.owner_id = data_path_.address().id;
  contact.owner_address = data_path_.address().address;
  contact.owner_host = data_path_.address().host;
  directory_.become_holder(record_keys::starting(record_keys::Table::Puts, ""),
                           net::encode(contact));
  registry::Transaction transaction{.erases = retire(overwritten, {})};
  Existing existing;
  std::vector<PublicationId> ids;
  for (Put& put : puts) {
    transaction.writes.push_back({put.stored->record_key, encode(put.manifest)});
    existing.try_emplace(put.part->key);
    ids.push_back(put.manifest.publication());
    leases_.offer(put.manifest.publication(), put.stored, std::move(put.guard));
    const std::lock_guard lock(mutex_);
    stored_.emplace(put.manifest.publication(), std::move(put.stored));
  }
  for (const auto& [key, manifests] : existing)
    transaction.reads.push_back({record_keys::puts_of(key)});
  try {
    const registry::Result result = directory_.transact(std::move(transaction), deadline);
    auto range = result.ranges.begin();
    for (auto& [key, manifests] : existing) manifests = read_puts((range++)->records);
  } catch (const Error&) {
    directory_.post({.erases = retire(ids, {})});
    throw;
  }
  return existing;
}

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
  for (const auto& [key, puts] : existing) {
    for (const ManifestPtr& put : superseded_puts(key, puts)) {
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
      records.push_back({entry.mapped()->record_key, false});
      (entry.mapped()->in_place ? in_place : copied).push_back(id);
      if (entry.mapped()->in_place) draining_.emplace(id, entry.mapped());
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
    leases_.withdraw(copied, {std::max(withdrawal.patience, whole_read), withdrawal.superseded});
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
  directory_.submit(
      {.erases = std::move(records)},
      [until_erased = superseded ? nullptr : until_gone](const auto&, const auto&) {});
}

void KeyStore::withdraw_key(const std::string& key, std::uint64_t revision) {
  const std::string records = record_keys::puts_of(key);
  std::vector<PublicationId> deleted;
  std::unique_lock lock(mutex_);
  for (const auto& [id, stored] : stored_) {
    if (stored->put_at < revision && stored->record_key.starts_with(records)) deleted.push_back(id);
  }
  lock.unlock();
  withdraw(deleted, false, {});
}

void KeyStore::clear() {
  std::unique_lock lock(mutex_);
  const auto dropped = std::exchange(stored_, {});
  lock.unlock();
}

}  // namespace shardwire::engine
