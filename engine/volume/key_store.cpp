#include "engine/volume/key_store.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <set>
#include <utility>

#include "core/concurrency/release_signal.hpp"
#include "core/random.hpp"
#include "engine/memory/snapshots.hpp"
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

/// A batch's parts of one key.
struct PartsOfKey {
  const Part* first = nullptr;
  const TensorType* type = nullptr;
  std::set<const layout::Selection*, SelectionOrder> slices;

  /// Refuses a part that could not be right together with the earlier ones.
  void add(const Part& part, const Form& form) {
    const bool repeats = !slices.insert(&form.shard.selection).second;
    if (first == nullptr) {
      first = &part;
      type = &form.type;
      return;
    }
    if (*type != form.type) {
      invalid("the batch has '{}' as {} and as {}", part.key, to_string(*type),
              to_string(form.type));
    }
    if (is_plain(*first) || is_plain(part) || (repeats && part.tensor.num_elements() > 0)) {
      invalid("the batch has {} of '{}' twice", layout::to_string(form.shard.selection), part.key);
    }
  }
};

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
  puts.reserve(parts.size());  // `by_key` points into them.
  std::unordered_map<std::string_view, PartsOfKey> by_key;
  for (const Part& part : parts) {
    const bool bytes = puts.size() >= parts.size() - byte_values;
    puts.push_back({&part,
                    check_part(part, bytes ? ValueKind::Bytes : ValueKind::Tensor),
                    {.owner = data_path_.address()}});
    by_key[part.key].add(part, puts.back().checked.form);
  }
  if (puts.empty()) return;
  gpu::await_streams(gpus_of(parts), options.streams, deadline);

  std::uint64_t revision = 0;
  Existing existing = look_up(puts, options.version, revision, deadline);
  for (const auto& [key, known] : existing) check_room(key, known, shards.at(key), deadline);
  read_rest(existing, PutVersion{.number = options.version.value_or(0)}, deadline);
  std::unordered_map<std::string_view, PutVersion> versions;
  for (Put& put : puts) {
    const std::string& key = put.part->key;
    const auto [version, added] = versions.try_emplace(key);
    if (added) {
      version->second = choose_put_version(key, put.checked.form.type, is_plain(*put.part),
                                           options.version, existing.at(key).manifests(), revision);
    }
    put.manifest.put_at = revision;
    put.manifest.version = version->second;
  }
  std::vector<PublicationId> moved;
  std::erase_if(puts, [&](const Put& put) {
    const auto stored = repeated(put, options.version.has_value());
    if (!stored) return false;
    // The earlier put serves on, unless that would tie the key to memory which this one lets go.
    const HeldShard& earlier = stored->shard;
    const bool serves_on = !earlier.in_place || (!options.copy && earlier.view == put.checked.view);
    if (!serves_on) moved.push_back(earlier.id);
    return serves_on;
  });
  number(puts);
  store(puts, options.copy);
  for (Put& put : puts) {
    put.guard = guard(put);
    if (put.guard->can_change()) put.guard->record();
    if (options.digest) put.guard->digests().record_all();
  }
  Existing announced = announce(puts, overwritten(puts), deadline);
  const ReleaseSignal released;
  withdraw(moved, true, released.hold());
  read_rest(announced, {}, deadline);
  sweep(announced, released, deadline);
}

KeyStore::Existing KeyStore::unread(std::span<const Put> puts) {
  Existing existing;
  for (const Put& put : puts) {
    existing.try_emplace(
        put.part->key, put.part->key,
        is_plain(*put.part) ? KnownPuts::Scope::Manifests : KnownPuts::Scope::Listed);
  }
  return existing;
}

KeyStore::Existing KeyStore::look_up(std::span<Put> puts,
                                     const std::optional<std::uint64_t>& version,
                                     std::uint64_t& revision, const Deadline& deadline) {
  Existing existing = unread(puts);
  std::vector<registry::Range> reads;
  std::map<std::string, std::string> key_by_ancestor;
  for (const auto& [key, known] : existing) {
    known.ask(reads);
    for (std::string& name : record_keys::ancestors(key)) {
      key_by_ancestor.try_emplace(std::move(name), key);
    }
  }
  for (const auto& [name, key] : key_by_ancestor) {
    reads.push_back({.key = record_keys::members(name), .count_only = true});
  }
  std::vector<std::pair<Put*, PublicationId>> twins;
  std::unique_lock lock(mutex_);
  for (Put& put : puts) {
    if (is_plain(*put.part) && !version) continue;
    for (const PublicationId id : held_.with_slice(put.part->key, {.number = version.value_or(0)},
                                                   put.checked.form.shard.selection)) {
      twins.emplace_back(&put, id);
      reads.push_back(
          {.key = record_keys::put(put.part->key, id), .prefix = false, .count_only = true});
    }
  }
  lock.unlock();

  const registry::Result result = directory_.transact({.reads = std::move(reads)}, deadline);
  revision = result.revision;
  std::span<const registry::RangeResult> ranges = result.ranges;
  for (auto& [key, known] : existing) known.take(ranges);
  auto range = ranges.begin();
  for (const auto& [name, key] : key_by_ancestor) {
    if ((range++)->count > 0) invalid("cannot put '{}': the name '{}' is shared", key, name);
  }
  for (const auto& [put, id] : twins) {
    if ((range++)->count > 0) put->twins.push_back(id);
  }
  return existing;
}

/// Reads all manifests of the keys that may have a complete version `above` this one, or by default
/// above their oldest.
void KeyStore::read_rest(Existing& existing, const std::optional<PutVersion>& above,
                         const Deadline& deadline) {
  std::vector<Existing::value_type*> unsure;
  std::vector<registry::Range> reads;
  std::unique_lock lock(mutex_);
  const Shortfalls none;
  for (auto& entry : existing) {
    auto& [key, known] = entry;
    const Shortfalls* learnt = held_.shortfalls(key);
    if (!known.needs_all(above.value_or(known.oldest_version()), learnt ? *learnt : none)) continue;
    known = KnownPuts(key, KnownPuts::Scope::All);
    known.ask(reads);
    unsure.push_back(&entry);
  }
  lock.unlock();
  if (unsure.empty()) return;

  const registry::Result result = directory_.transact({.reads = std::move(reads)}, deadline);
  std::span<const registry::RangeResult> ranges = result.ranges;
  for (auto* entry : unsure) {
    auto& [key, known] = *entry;
    known.take(ranges);
    Shortfalls found = known.shortfalls(above.value_or(known.oldest_version()));
    const std::lock_guard relock(mutex_);
    if (Shortfalls* learnt = held_.shortfalls(key)) *learnt = std::move(found);
  }
}

void KeyStore::check_room(const std::string& key, const KnownPuts& known, std::size_t added,
                          const Deadline& deadline) {
  std::size_t count = known.shard_count();
  if (count + added > kMaxShardsPerKey && !known.has_all()) {
    const registry::Range all{
        .key = record_keys::puts_of(key), .count_only = true, .upper_bound = true};
    count = directory_.transact({.reads = {all}}, deadline).ranges.front().count;
  }
  check_shard_count(key, count + added);
}

std::shared_ptr<KeyStore::Stored> KeyStore::find(PublicationId publication) {
  const std::lock_guard lock(mutex_);
  const auto entry = stored_.find(publication);
  return entry != stored_.end() ? entry->second : nullptr;
}

/// The put of the same shard and version that this volume holds, if any. Refuses one that differs.
std::shared_ptr<KeyStore::Stored> KeyStore::repeated(const Put& put, bool versioned) {
  const layout::Selection& selection = put.checked.form.shard.selection;
  for (const PublicationId twin : put.twins) {
    auto earlier = find(twin);
    if (!earlier) continue;
    if (put.part->tensor.num_elements() == 0) return earlier;
    if (!versioned) {
      invalid("{} of '{}' was put before, so it needs a version above 0",
              layout::to_string(selection), put.part->key);
    }
    if (!same_bytes(put.checked.view, earlier->shard.view)) {
      invalid("version {} of '{}' was put before with other contents; use a higher version",
              put.manifest.version.number, put.part->key);
    }
    return earlier;
  }
  return nullptr;
}

/// Lists a whole tensor, the first shard of each version, and one that takes the place of a listed
/// one.
void KeyStore::number(std::span<Put> puts) {
  std::set<std::string_view> keys;
  const std::lock_guard lock(mutex_);
  for (Put& put : puts) {
    const std::string& key = put.part->key;
    const bool first = is_plain(*put.part) ||
                       (keys.insert(key).second && !held_.has_listed(key, put.manifest.version));
    put.manifest.id = record_keys::put_id(
        random_id(), first || std::ranges::any_of(put.twins, record_keys::is_listed));
  }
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
    put.stored = std::make_shared<Stored>(Stored{.shard = {.id = put.manifest.publication(),
                                                           .key = put.part->key,
                                                           .version = put.manifest.version,
                                                           .selection = form.shard.selection,
                                                           .put_at = put.manifest.put_at,
                                                           .view = put.checked.view,
                                                           .in_place = in_place(put)}});
    if (put.stored->shard.in_place) {
      put.stored->keep_alive = put.part->tensor.owner;
    } else if (const std::int64_t size = put.checked.store_as(form.type.dtype); size > 0) {
      // Tied weights are stored once.
      if (aliases[i] != i && !puts[aliases[i]].stored->shard.in_place &&
          puts[aliases[i]].checked.form.shard.strides == form.shard.strides) {
        places[i] = places[aliases[i]];
      } else {
        const datapath::Block block =
            data_path_.volume_memory(device_of(put.checked.view)).allocate(size);
        places[i] = {block.region, block.offset};
        snapshots.push_back({&put.checked.view, form.type.dtype, &form, block.data()});
      }
      put.stored->shard.view.address =
          std::bit_cast<std::int64_t>(places[i].region->data() + places[i].offset);
      put.stored->shard.view.strides = form.shard.strides;
    }
    put.stored->region = places[i].region;
    put.manifest.in_place = put.stored->shard.in_place;
    put.manifest.fill(std::array{Manifest::Shard{put.part->key, &put.checked.form}},
                      {{places[i].region ? places[i].region->id() : 0, places[i].offset}});
  }
  take_snapshots(snapshots, *data_path_.network().reactor);
}

std::shared_ptr<WriteGuard> KeyStore::guard(const Put& put) const {
  const datapath::Region* region = put.stored->region.get();
  const bool tracked = put.stored->shard.in_place && put.part->tensor.tracking.storage != nullptr;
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
std::vector<PublicationId> KeyStore::overwritten(std::span<const Put> puts) {
  std::vector<PublicationId> lost;
  const std::lock_guard lock(mutex_);
  for (const Put& put : puts) {
    held_.take_overwritten(put.part->key, put.manifest.version, put.checked.view, lost);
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
  Existing existing = unread(puts);
  for (const auto& [key, known] : existing) known.ask(transaction.reads);
  std::vector<PublicationId> ids;
  for (Put& put : puts) {
    ids.push_back(put.manifest.publication());
    transaction.writes.push_back(
        {record_keys::put(put.part->key, ids.back()), encode(put.manifest)});
    leases_.offer(ids.back(), put.stored, std::move(put.guard));
  }
  try {
    std::unique_lock lock(mutex_);
    for (Put& put : puts) {
      held_.add(put.stored->shard);
      stored_.emplace(put.manifest.publication(), std::move(put.stored));
    }
    held_.take_tallies(transaction);
    const registry::Result result =
        directory_.transact(std::move(transaction), deadline, [&] { lock.unlock(); });
    std::span<const registry::RangeResult> ranges = result.ranges;
    for (auto& [key, known] : existing) known.take(ranges);
  } catch (const Error&) {
    unlist(retire(ids, {}), nullptr);
    throw;
  }
  return existing;
}

}  // namespace shardwire::engine
