#include "engine/client/relay.hpp"

#include <algorithm>
#include <bit>
#include <set>
#include <tuple>
#include <utility>

#include "core/log.hpp"
#include "core/random.hpp"
#include "engine/records/record_keys.hpp"

namespace shardwire::engine {
namespace {

/// More waves let the next worker start sooner, and each costs a few round trips.
constexpr std::int64_t kMostWaves = 64;
/// Given so many, each is made large enough to be copied past the caches, which is faster.
constexpr std::int64_t kEnoughWaves = 16;
constexpr std::int64_t kSmallestWaveBytes = 256 * kKiB;
constexpr std::chrono::milliseconds kHeartbeatPeriod{50};
/// After this many have failed in one pull, the trainers are the better bet.
constexpr std::size_t kMostFailures = 8;

std::vector<std::size_t> wave_ends(const Destinations& destinations, const StagedParts* staged) {
  const std::int64_t total = destinations.total_bytes();
  const bool is_large = total >= kEnoughWaves * kLargerThanCaches;
  const std::int64_t size =
      std::max(total / kMostWaves, is_large ? kLargerThanCaches : kSmallestWaveBytes);
  const std::size_t count = destinations.targets().size();
  std::vector<std::size_t> ends;
  std::int64_t bytes = 0;
  for (std::size_t end = 1; end <= count; ++end) {
    bytes += destinations.bytes_of(end - 1);
    const bool ends_group = staged != nullptr && std::ranges::binary_search(staged->ends(), end);
    if (bytes < size && end < count && !ends_group) continue;
    ends.push_back(end);
    bytes = 0;
  }
  return ends;
}

/// Tensors that touch or interleave share an extent, which has the smallest of their units.
std::shared_ptr<const datapath::ChangeMap> change_map_of(std::span<const Part> parts) {
  std::vector<datapath::ChangeMap::Extent> extents;
  for (const layout::Extent& extent : extents_of(footprints_of(parts))) {
    extents.push_back(
        {std::bit_cast<const std::byte*>(extent.begin), extent.size(), marked_unit(DType::Int64)});
  }
  for (const Part& part : parts) {
    if (part.tensor.num_elements() == 0) continue;
    const auto* data = static_cast<const std::byte*>(part.tensor.data);
    auto& extent =
        *std::prev(std::ranges::upper_bound(extents, data, {}, &datapath::ChangeMap::Extent::data));
    extent.unit = std::min(extent.unit, marked_unit(part.tensor.dtype));
  }
  return std::make_shared<const datapath::ChangeMap>(std::move(extents));
}

std::uint64_t layout_of(const Manifest& manifest) {
  std::uint64_t hash = 0;
  for (std::size_t entry = 0; entry < manifest.size(); ++entry) {
    const layout::Selection& selection = manifest.form(entry).shard.selection;
    hash = mix_bytes(hash, manifest.key(entry));
    hash = mix_bits(hash + (selection.flat ? 2 : 1));
    for (const std::int64_t number : flatten(selection)) hash = mix_bits(hash + number);
  }
  return hash;
}

}  // namespace

Relay::Relay(ClientCore& client, std::string name, SubscriptionId reader, Seconds patience)
    : client_(client),
      volume_(client.relay_volume()),
      name_(std::move(name)),
      patience_(checked_duration(patience, "patience")),
      id_(reader),
      relays_(client, name_) {
  // Should what it serves be superseded, it will tell a registry that has forgotten.
  volume_->directory->follow(record_keys::completed(name_));
}

Relay::~Relay() {
  volume_->directory->unfollow(record_keys::completed(name_));
  withdraw(patience_);
  if (announced_manifest_ != ManifestId::None) {
    volume_->directory->post(
        {.erases = {{record_keys::relay_manifest(name_, announced_manifest_)}}});
  }
  released_.wait_uninterruptibly();
}

std::optional<RunVersion> Relay::held(const ShareReader& reader, bool verified) {
  if (bound_reader_ != &reader) return {};
  if (state_.member == MemberId::None || bound_.expired() || binding_->is_stale()) return {};
  if (attempt([&] { guard_->check(); })) return {};
  if (verified && (!state_.verified || guard_->digests().find_change())) return {};
  return RunVersion{state_.completed_at, state_.run, state_.version};
}

Report Relay::pull(const ShareReader& reader, LeasedPlan leased,
                   const std::function<void(std::size_t)>& proven, const ReadOptions& options,
                   Clock::time_point planning_since, const Deadline& deadline) {
  const std::vector<Part>& parts = reader.parts_read();
  const RunVersion run_version = reader.run_version();
  // The parts are in order, so those of one key look it up once.
  Located found;
  std::pair<const RunLayout*, std::string> found_for;
  std::shared_ptr<const RunLayout> relays;
  // What it holds already must not be made to match another worker, whose weights may have changed.
  const bool reads_relays =
      leased.base != run_version.version || !reader.has_leased_trainers(*leased.leases);
  leased.locate = [&, at_trainers = leased.locate](std::size_t target, const SourceIds& avoid) {
    if (!reads_relays) return at_trainers(target, avoid);
    const auto chosen = relays_.choose(run_version, avoid, deadline).layout;
    if (std::pair key(chosen.get(), parts[target].key); key != found_for) {
      relays = chosen;
      found = relays->find(key.second, RunLayout::EmptyShards::Any);
      found_for = std::move(key);
    }
    found.priority = avoid.size() < kMostFailures ? SourcePriority::Relay : SourcePriority::Listed;
    std::vector<Located> located = at_trainers(target, avoid);
    located.push_back(found);
    return located;
  };
  Reading reading(client_, {&leased, 1}, options, planning_since, deadline);
  reading.check_sources();

  // Not before the next version is leased, and not after others have begun to wait for this one.
  retract(deadline);
  bind(leased.plan->destinations(), reader);
  const Reading::Waves waves{wave_ends(*leased.plan->destinations(), reader.staged()), &plans_,
                             [&](std::size_t end, const auto& sums) {
                               record(*leased.plan->destinations(), sums);
                               serve(end);
                               proven(end);
                             },
                             [this] { heartbeat(); }};
  const auto changes = changes_for(leased, reader);
  if (changes && changes != changes_ && !changes->bases().empty()) leased.marked = changes.get();
  try {
    offer(run_version, options.verify, changes);
    join(waves.ends.size(), deadline);
    renew_plans(reader, reads_relays ? relays_.choose(run_version, {}, deadline).members
                                     : std::vector<Member>{});
    Report report = reading.run(waves);
    changes_ = changes;
    changes_of_ = run_version;
    return report;
  } catch (...) {
    withdraw({});
    released_.wait_uninterruptibly();
    throw;
  }
}

std::shared_ptr<const datapath::Changes> Relay::changes_for(const LeasedPlan& leased,
                                                            const ShareReader& reader) {
  const auto keeps_track = [](const auto& entry) { return entry.second.state().changes != 0; };
  if (std::ranges::none_of(leased.leases->all(), keeps_track)) return nullptr;
  if (!change_map_) change_map_ = change_map_of(reader.parts_read());
  RunVersion held = reader.run_version();
  if (changes_ && changes_of_ == held) return changes_;
  auto first = std::make_shared<const datapath::Changes>(change_map_);
  if (!leased.base || leased.base == held.version || !leased.leases->has_delta_from(*leased.base)) {
    return first;
  }
  held.version = *leased.base;
  return std::make_shared<const datapath::Changes>(
      change_map_, held.version, changes_ && changes_of_ == held ? *changes_ : *first);
}

void Relay::renew_plans(const ShareReader& reader, const std::vector<Member>& relays) {
  std::vector<ManifestPtr> manifests;
  manifests.reserve(relays.size());
  for (const Member& relay : relays) manifests.push_back(relay.manifest);
  if (planned_for_.lock() != reader.layout() || manifests != planned_relays_) plans_.clear();
  planned_for_ = reader.layout();
  planned_relays_ = std::move(manifests);
  for (const auto& plan : plans_) {
    if (plan) plan->renew_members(relays);
  }
}

void Relay::bind(const std::shared_ptr<const Destinations>& destinations,
                 const ShareReader& reader) {
  if (bound_.lock() == destinations && !binding_->is_stale()) return;
  const std::vector<Part>& parts = reader.parts_read();
  const auto& targets = destinations->targets();
  std::vector<Part> served;
  std::vector<std::size_t> served_targets;
  std::set<std::tuple<std::string_view, const layout::Selection&>> seen;
  plans_.clear();
  change_map_.reset();
  changes_.reset();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (reader.staged() != nullptr && !reader.staged()->lasts(i)) continue;
    if (!targets[i].type || !seen.emplace(parts[i].key, targets[i].shard.selection).second)
      continue;
    served.push_back({parts[i].key, parts[i].tensor, parts[i].slice, targets[i].type->shape});
    served.back().tensor.properties = {};
    served_targets.push_back(i);
  }
  binding_ = std::make_shared<Binding>(volume_->data_path, served, ShareOptions{});
  volume_->leases->describe(binding_->manifest().id, binding_->encoded_places());
  tracked_ = binding_->track(served);
  bound_ = destinations;
  bound_reader_ = &reader;
  entry_targets_ = std::move(served_targets);
  state_.manifest = binding_->manifest().id;
  state_.layout = layout_of(binding_->manifest());
}

void Relay::offer(const RunVersion& run_version, bool verified,
                  std::shared_ptr<const datapath::Changes> changes) {
  if (changes) volume_->data_path.offer_changes(changes);
  state_.member = MemberId{random_id()};
  state_.volume = volume_->data_path.address().id;
  state_.run = run_version.run;
  state_.completed_at = run_version.completed_at;
  state_.version = run_version.version;
  state_.verified = verified;
  entries_served_ = 0;
  // Its readers turn to another source when they hear this.
  guard_ = binding_->guard(
      0,
      std::make_shared<PublicationDigests>(ManifestPtr(binding_, &binding_->manifest()), 0,
                                           *volume_->data_path.transports()),
      tracked_, {ErrorCode::VersionRevoked, "at a worker, which therefore no longer reshares it"},
      WriteGuard::Scope::AnyWrite);
  {
    const std::lock_guard lock(mutex_);
    served_ = binding_;
  }
  volume_->leases->open_member(state_.member);
  volume_->leases->offer(PublicationId(state_.member),
                         {.member = state_.member,
                          .version = state_.version,
                          .manifest = state_.manifest,
                          .entries_arrived = 0,
                          .changes = std::move(changes)},
                         binding_, guard_);
}

void Relay::join(std::size_t waves, const Deadline& deadline) {
  registry::Directory& directory = *volume_->directory;
  if (announced_manifest_ != state_.manifest) {
    StoredManifest stored(volume_->directory, binding_->manifest());
    directory.post({.erases = {{record_keys::relay_manifest(name_, announced_manifest_)}},
                    .writes = {{record_keys::relay_manifest(name_, state_.manifest),
                                std::move(stored.value)}}});
    announced_lists_ = std::move(stored.lists);
    announced_manifest_ = state_.manifest;
  }
  std::vector<registry::Record> records;
  try {
    // One step and one try, so that of any two workers only one sees the other.
    records = directory
                  .transact({.writes = {{record_keys::relay(name_, id_), net::encode(state_)}},
                             .reads = {{record_keys::relays(name_)}},
                             .patient = false},
                            deadline.within(client_.failover_after))
                  .ranges.front()
                  .records;
  } catch (const Error& error) {
    if (!registry::is_outage(error)) throw;
    log(LogLevel::Warning,
        fmt::format("reading '{}' without other workers: {}", name_, error.what()));
  }
  relays_.joined(std::move(records), state_.member, waves);
}

/// So the digests that readers get from here go back to the trainers'.
void Relay::record(const Destinations& destinations, const Reading::Sums& sums) {
  if (sums.empty()) return;
  for (std::size_t entry = entries_served_; entry < entry_targets_.size(); ++entry) {
    const Destinations::Target& target = destinations.targets()[entry_targets_[entry]];
    const auto sum = sums.find(target.alias_of);
    if (sum == sums.end()) continue;
    // Of tied keys one is read. Its digest holds for another only at the same place in the tensor.
    const Destinations::Target& read = destinations.targets()[target.alias_of];
    const bool alike = read.type == target.type && read.shard.selection == target.shard.selection;
    guard_->digests().record(entry, alike ? std::optional(sum->second) : std::nullopt);
  }
}

void Relay::serve(std::size_t targets) {
  entries_served_ = std::ranges::lower_bound(entry_targets_, targets) - entry_targets_.begin();
  guard_->record(entries_served_);
  volume_->leases->advance(PublicationId(state_.member), entries_served_);
}

void Relay::heartbeat() {
  const auto now = Clock::now();
  if (state_.member == MemberId::None || now < last_heartbeat_ + kHeartbeatPeriod) return;
  last_heartbeat_ = now;
  volume_->leases->advance(PublicationId(state_.member), entries_served_);
}

void Relay::withdraw(Clock::duration patience) {
  const MemberId member = std::exchange(state_.member, {});
  if (member == MemberId::None) return;
  volume_->directory->post({.erases = {{record_keys::relay(name_, id_)}}});
  volume_->leases->close_member(member);
  volume_->leases->withdraw(std::array{PublicationId(member)}, {patience, false, released_.hold()});
  guard_.reset();
}

void Relay::retract(const Deadline& deadline) {
  const Hold timed = member() != MemberId::None ? timing(volume_->reader_wait) : nullptr;
  withdraw(patience_);
  released_.wait(deadline, "waiting for the workers that read the last version from this one");
  const std::lock_guard lock(mutex_);
  served_.reset();
}

void Relay::release(const Deadline& deadline) {
  retract(deadline);
  plans_.clear();
  bound_.reset();
  binding_.reset();
  tracked_.reset();
  change_map_.reset();
  changes_.reset();
  volume_->data_path.release_idle_memory();
}

bool Relay::serves(std::span<const std::span<const std::byte>> memory) const {
  std::unique_lock lock(mutex_);
  const auto binding = served_.lock();
  lock.unlock();
  return binding && binding->overlaps(memory);
}

}  // namespace shardwire::engine
