#include "engine/volume/publisher.hpp"

#include <algorithm>
#include <utility>

#include "core/concurrency/backoff.hpp"
#include "core/random.hpp"
#include "engine/catalog/pulls.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records/run_history.hpp"
#include "engine/volume/membership.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kAnnounceLimit{10};
constexpr Seconds kLeaveLimit{2};

void check_options(const std::string& name, const ShareOptions& options) {
  record_keys::check(name, "share name");
  if (name.ends_with('/')) invalid("the share name '{}' cannot end in '/'", name);
  if (options.world_size < 1 || options.world_size > kMaxWorldSize) {
    invalid("world_size must be from 1 to {}, not {}", kMaxWorldSize, options.world_size);
  }
  if (options.rank < 0 || options.rank >= options.world_size) {
    invalid("rank must be from 0 to {}, not {}", options.world_size - 1, options.rank);
  }
  if (options.max_snapshots < 2 || std::cmp_greater(options.max_snapshots, kMaxSnapshots)) {
    invalid("max_snapshots must be from 2 to {}, not {}", kMaxSnapshots, options.max_snapshots);
  }
}

void check_full_keys(const std::string& name, const std::vector<Part>& parts) {
  for (const Part& part : parts)
    record_keys::check(name + '/' + part.key, "key with its share's name");
}

/// Training does not wait for a registry that is away. The directory makes up for it later.
template <class Step>
void try_announcing(const std::string& name, std::string_view what, const Step& step) {
  try {
    step();
  } catch (const Error& error) {
    if (!registry::is_outage(error)) throw;
    log(LogLevel::Warning,
        fmt::format("{} of '{}' is not announced yet: {}", what, name, error.what()));
  }
}

}  // namespace

Publisher::Publisher(std::shared_ptr<VolumeCore> volume, std::string name, std::vector<Part> parts,
                     PartsProvider provider, ShareOptions options)
    : volume_(std::move(volume)),
      name_(std::move(name)),
      provider_(std::move(provider)),
      options_(std::move(options)),
      patience_(checked_duration(options_.patience, "patience")) {
  const Call call(volume_->calls, kDefaultTimeout);
  check_options(name_, options_);
  const std::exception_ptr failure = attempt([&] {
    rebind(parts, call.deadline());
    gpu_parts_.bind(parts);
    tracked_ = binding_->track(parts);
    if (!provider_) parts_ = std::move(parts);
  });
  if (options_.quantize) {
    exchange_.emplace(options_).agree(failure ? nullptr : binding_->quantized(), failure);
  }
  if (failure) std::rethrow_exception(failure);
  join(exchange_ ? Deadline(kDefaultTimeout, call.stop_source().get_token()) : call.deadline());
}

/// A rank that could not join would leave the others of its group waiting in their first publish.
void Publisher::join(const Deadline& deadline) {
  const std::exception_ptr own = attempt([&] {
    state_ = join_run(*volume_, name_, options_, conflicts_, deadline);
    volume_->leases->open_member(state_.id);
  });
  const std::exception_ptr any = exchange_ ? attempt([&] { exchange_->confirm(own); }) : own;
  if (any && !own) leave();
  if (any) std::rethrow_exception(any);
}

Publisher::~Publisher() {
  close();
}

Seconds Publisher::longest_call() const {
  return options_.patience + kDefaultTimeout;
}

record::MemberT Publisher::state() const {
  const std::lock_guard lock(mutex_);
  return state_;
}

void Publisher::refuse_replaced() const {
  invalid(
      "cannot publish '{}': another run has taken the name over, so no worker reads this one; "
      "share it again to take it back",
      name_);
}

void Publisher::check_version(std::uint64_t version) const {
  const std::lock_guard lock(mutex_);
  if (replaced_) refuse_replaced();
  if (state_.since != 0 && version <= state_.latest) {
    invalid("cannot publish version {} of '{}': versions must rise, and the last was {}", version,
            name_, state_.latest);
  }
}

std::optional<std::uint64_t> Publisher::version() const {
  const record::MemberT now = state();
  if (now.offered.empty()) return {};
  return now.offered.back();
}

bool Publisher::serves(std::span<const std::span<const std::byte>> memory) const {
  std::unique_lock lock(mutex_);
  const auto binding = served_.lock();
  lock.unlock();
  return binding && binding->overlaps(memory);
}

void Publisher::offer(std::uint32_t buffer, std::uint64_t version) {
  Buffer& filled = buffers_.at(buffer);
  filled.version = filled.last_version = version;
  filled.publication = PublicationId{random_id()};
  std::unique_lock lock(mutex_);
  state_.since = first_announced_.revision;
  state_.latest = version;
  state_.offered.push_back(version);
  served_ = binding_;
  lock.unlock();
  if (filled.changes) volume_->data_path.offer_changes(filled.changes);
  const ShareVersion all{state_.id, version, binding_->manifest().id, buffer, {}, filled.changes};
  if (binding_->is_partly_copied() && !filled.copies) {
    ShareVersion copies = all;
    copies.copies_only = true;
    volume_->leases->offer(filled.copies.emplace(PublicationId{random_id()}), copies, binding_,
                           filled.guard);
  }
  volume_->leases->offer(filled.publication, all, binding_, filled.guard);
}

void Publisher::withdraw(Buffer& buffer, std::optional<Clock::duration> patience) {
  if (!buffer.version) {
    if (options_.copy && patience) volume_->leases->revoke_after(buffer.publication, *patience);
    return;
  }
  volume_->leases->withdraw({&buffer.publication, 1}, {patience, false, buffer.released.hold()});
  const std::lock_guard lock(mutex_);
  std::erase(state_.offered, *buffer.version);
  buffer.version.reset();
}

void Publisher::withdraw_copies(Buffer& buffer) {
  if (const auto copies = std::exchange(buffer.copies, {})) {
    volume_->leases->withdraw({&*copies, 1}, {patience_, false, buffer.copies_released.hold()});
  }
}

void Publisher::withdraw_all() {
  for (Buffer& buffer : buffers_) {
    withdraw(buffer, patience_);
    withdraw_copies(buffer);
  }
}

void Publisher::vacate(Buffer& buffer, const Deadline& deadline) {
  const Hold timed = buffer.version || buffer.copies ? timing(volume_->reader_wait) : nullptr;
  withdraw_copies(buffer);
  await_readers(buffer, deadline);
  buffer.copies_released.wait(deadline, "waiting for readers");
}

/// Of what is served in place, or of a snapshot.
void Publisher::await_readers(Buffer& buffer, const Deadline& deadline) {
  withdraw(buffer, patience_);
  buffer.released.wait(deadline, "waiting for readers");
  const std::lock_guard lock(mutex_);
  served_.reset();
}

std::optional<std::uint32_t> Publisher::find_free_buffer() const {
  for (std::uint32_t i = 0; i < buffers_.size(); ++i) {
    if (!buffers_[i].version && buffers_[i].released.is_released()) return i;
  }
  return {};
}

bool Publisher::add_buffer() {
  if (std::ssize(buffers_) == options_.max_snapshots) return false;
  try {
    binding_->add_buffer(volume_->data_path);
  } catch (const Error& error) {
    log(LogLevel::Warning, fmt::format("'{}' waits for its readers: {}", name_, error.what()));
    return false;
  }
  volume_->leases->describe(binding_->manifest().id, binding_->encoded_places());
  buffers_.emplace_back();
  return true;
}

/// A slow reader keeps its snapshot, and later versions take turns in the other buffers. It is
/// revoked only if all are held for the whole patience.
std::uint32_t Publisher::choose_snapshot_buffer(const Deadline& deadline) {
  const auto newest = std::ranges::max_element(buffers_, {}, &Buffer::version) - buffers_.begin();
  const Hold timed = buffers_[1].last_version ? timing(volume_->reader_wait) : nullptr;
  for (Buffer& buffer : buffers_) {
    if (&buffer != &buffers_[newest]) withdraw(buffer, {});
  }
  if (const auto free = find_free_buffer()) return *free;
  if (add_buffer()) return buffers_.size() - 1;
  withdraw(buffers_[newest], {});
  const auto patient_until = Clock::now() + patience_;
  Backoff backoff(Seconds(0.0001), Seconds(0.005));
  for (bool has_revoked = false;; deadline.sleep(backoff.next())) {
    if (const auto free = find_free_buffer()) return *free;
    deadline.check("waiting for readers");
    if (Clock::now() < patient_until || std::exchange(has_revoked, true)) continue;
    withdraw(*std::ranges::min_element(buffers_, {}, &Buffer::last_version), Clock::duration{});
  }
}

void Publisher::retract() {
  const Call call(volume_->calls, calls_, longest_call());
  if (options_.copy) return;
  const TimedMutex::Lock alone(call_mutex_, call.deadline());
  if (!binding_ || !binding_->serves_in_place()) return;
  // The registry is not told: a reader that comes now is given a reservation.
  const Hold timed = buffers_[0].version ? timing(volume_->reader_wait) : nullptr;
  await_readers(buffers_[0], call.deadline());
}

void Publisher::release() {
  const Call call(volume_->calls, calls_, longest_call());
  const TimedMutex::Lock alone(call_mutex_, call.deadline());
  // All at once, so that their readers' patience runs side by side.
  withdraw_all();
  for (const Buffer& buffer : buffers_) {
    buffer.released.wait(call.deadline(), "waiting for readers");
    buffer.copies_released.wait(call.deadline(), "waiting for readers");
  }
  unbind();
  if (provider_) parts_.clear();
  volume_->data_path.release_idle_memory();
}

void Publisher::unbind() {
  buffers_.clear();
  binding_.reset();
  tracked_.reset();
}

bool Publisher::restore(const CudaStreams& streams) {
  const Call call(volume_->calls, calls_, longest_call());
  const TimedMutex::Lock alone(call_mutex_, call.deadline());
  if (version()) return true;
  if (options_.copy || !binding_) return false;
  const Buffer& buffer = buffers_[0];
  if (!buffer.guard || binding_->is_stale()) return false;
  gpu::await_streams(binding_->gpus(), streams, call.deadline());
  if (!buffer.guard->is_provably_unchanged()) return false;
  // The registry still lists this version.
  offer(0, state().latest);
  return true;
}

void Publisher::rebind(const std::vector<Part>& parts, const Deadline& deadline) {
  check_full_keys(name_, parts);
  auto binding = std::make_shared<Binding>(volume_->data_path, parts, options_);
  volume_->leases->describe(binding->manifest().id, binding->encoded_places());
  for (Buffer& buffer : buffers_) {
    // Readers of a snapshot keep its memory, and the new binding has its own.
    if (!options_.copy) vacate(buffer, deadline);
    withdraw(buffer, patience_);
  }
  binding_ = std::move(binding);
  buffers_ = std::vector<Buffer>(binding_->buffers());
}

void Publisher::announce_manifest(const Deadline& deadline) {
  const Manifest& manifest = binding_->manifest();
  if (announced_manifest_ == manifest.id) return;
  const record::MemberT now = state();
  const std::string key = record_keys::manifest(name_, now.run, now.id);
  StoredManifest stored(volume_->directory, manifest);
  registry::Transaction transaction{.writes = {{key, std::move(stored.value)}}};
  if (first_announced_.revision == 0) {
    if (now.rank == 0 && !stored.lists.empty()) {
      registry::sweep_shared_values(*volume_->directory, deadline);
    }
    first_announced_ = volume_->directory->transact(std::move(transaction), deadline);
  } else {
    announcer_.send(std::move(transaction));
  }
  announced_manifest_ = manifest.id;
  announced_lists_ = std::move(stored.lists);
}

void Publisher::publish(std::uint64_t version, const CudaStreams& streams) {
  const Call call(volume_->calls, calls_, longest_call());
  const TimedMutex::Lock alone(call_mutex_, call.deadline());
  bool has_exchanged = false;
  const std::exception_ptr failure = attempt([&] {
    fill_and_offer(version, streams, call, [&](std::span<fp8::Magnitude> maxima) {
      has_exchanged = true;
      exchange_.value().combine(binding_->quantized(), maxima, nullptr);
    });
  });
  if (!failure) return;
  // The other ranks are waiting for this one's maxima.
  if (exchange_ && !has_exchanged) exchange_->combine(nullptr, {}, failure);
  std::rethrow_exception(failure);
}

void Publisher::fill_and_offer(std::uint64_t version, const CudaStreams& streams, const Call& call,
                               const Binding::CombineMaxima& combine) {
  check_version(version);
  const bool first = state().since == 0;
  if (first) conflicts_.check_name(state(), call.deadline());

  const bool asks =
      provider_ && (!options_.parts_changed || parts_.empty() || options_.parts_changed());
  if (asks) parts_.clear();
  std::vector<Part> provided = asks ? provider_() : std::vector<Part>{};
  call.deadline().check("waiting for the parts");
  const std::vector<Part>& parts = asks ? provided : parts_;
  if (asks) gpu_parts_.bind(parts);
  gpu_parts_.check_mapped();
  if (!binding_ || binding_->is_stale() || (asks && !binding_->serves(parts))) {
    rebind(parts, call.deadline());
  }
  if (asks || !tracked_) tracked_ = binding_->track(parts);
  announce_manifest(call.deadline());

  const std::uint32_t index = options_.copy ? choose_snapshot_buffer(call.deadline()) : 0;
  Buffer& buffer = buffers_.at(index);
  vacate(buffer, call.deadline());
  buffer.guard.reset();
  buffer.changes.reset();
  gpu::await_streams(binding_->gpus(), streams, call.deadline());
  buffer.changes =
      binding_->snapshot(parts, index, version, *volume_->data_path.network().reactor, combine);
  auto digests = std::make_shared<PublicationDigests>(ManifestPtr(binding_, &binding_->manifest()),
                                                      index, *volume_->data_path.transports());
  if (options_.digest) digests->record_all();
  buffer.guard = binding_->guard(
      index, std::move(digests), tracked_,
      make_error(
          ErrorCode::VerifyFailed,
          "after rank {} had published it as version {}; change weights only within update() "
          "or after retract(), or share them with copy=True",
          options_.rank, version),
      WriteGuard::Scope::Contents);
  buffer.guard->record();
  if (asks && options_.parts_changed) {
    // So that the caller can still free them, as offloading does.
    binding_->disown_copied(provided);
    parts_ = std::move(provided);
  }
  offer(index, version);
  // Not within the call's own limit, which a wait for other ranks may have used up.
  announce_state(first, Deadline(kAnnounceLimit, call.stop_source().get_token()));
}

void Publisher::announce_state(bool first, const Deadline& deadline) {
  const record::MemberT now = state();
  registry::Transaction transaction{.writes = {state_record(name_, now)},
                                    .reads = {{record_keys::completed(name_), false}}};
  if (now.world_size >= record_keys::kFewestCountedRanks) {
    if (!offer_key_.empty()) transaction.erases = {{offer_key_, false}};
    offer_key_ = record_keys::offer(name_, now);
    transaction.writes.push_back({offer_key_});
  }
  try_announcing(name_, fmt::format("version {}", now.latest), [&] {
    const auto result = first ? volume_->directory->transact(std::move(transaction), deadline)
                              : announcer_.send(std::move(transaction));
    if (result && !result->ranges.empty()) note_newer_run(*result);
    if (run_recorded_ || !result || !announcer_.is_up_to_date()) return;
    run_recorded_ = record_completion(*volume_->directory, name_, now, deadline);
  });
}

void Publisher::note_newer_run(const registry::Result& result) {
  const std::lock_guard lock(mutex_);
  replaced_ = is_superseded(completed_in(result.ranges.front()), state_);
  if (replaced_) refuse_replaced();
}

void Publisher::wait_pulled(std::int64_t readers, std::optional<std::uint64_t> version,
                            Seconds timeout) {
  const Call call(volume_->calls, calls_, timeout);
  const record::MemberT now = state();
  if (now.since == 0) invalid("'{}' has no version to be pulled; publish one first", name_);
  await_pulls(*volume_->directory, name_, now.run, first_announced_, readers,
              version.value_or(now.latest), call.deadline());
}

void Publisher::close() {
  calls_.close([this] { leave(); });
}

void Publisher::leave() {
  const record::MemberT now = state();
  withdraw_all();
  volume_->leases->close_member(now.id);
  if (!offer_key_.empty()) volume_->directory->post({.erases = {{offer_key_, false}}});
  announced_lists_.clear();
  try {
    leave_run(*volume_->directory, name_, now, Deadline(kLeaveLimit));
  } catch (const Error& error) {
    log(LogLevel::Debug, error.what());
  }
  if (!options_.copy && binding_) {
    buffers_[0].released.wait_uninterruptibly();
    buffers_[0].copies_released.wait_uninterruptibly();
  }
  unbind();
  parts_.clear();
  exchange_.reset();
  options_.group = nullptr;
  options_.parts_changed = nullptr;
  provider_ = nullptr;
}

}  // namespace shardwire::engine
