#include "engine/publisher.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/random.hpp"
#include "engine/names.hpp"
#include "engine/roster.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kAnnounceLimit{10};
constexpr Seconds kLeaveLimit{2};

void check_options(const std::string& name, const ShareOptions& options) {
  names::check(name, "share name");
  if (name.ends_with('/')) invalid("the share name '{}' cannot end in '/'", name);
  if (options.world_size < 1 || options.world_size > kMaxWorldSize) {
    invalid("world_size must be from 1 to {}, not {}", kMaxWorldSize, options.world_size);
  }
  if (options.rank < 0 || options.rank >= options.world_size) {
    invalid("rank must be from 0 to {}, not {}", options.world_size - 1, options.rank);
  }
}

void check_full_keys(const std::string& name, const std::vector<Part>& parts) {
  for (const Part& part : parts) names::check(name + '/' + part.key, "key with its share's name");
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
  const Call call(volume_->gate, kDefaultTimeout);
  check_options(name_, options_);
  rebind(parts, call.deadline());
  if (!provider_) fixed_parts_ = std::move(parts);
  state_ = join_run(*volume_->directory, name_, options_, call.deadline());
  volume_->leases->open_member(state_.id);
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

void Publisher::check_version(std::uint64_t version) const {
  const record::MemberT now = state();
  if (now.since != 0 && version <= now.latest) {
    invalid("cannot publish version {} of '{}': versions must rise, and the last was {}", version,
            name_, now.latest);
  }
}

std::optional<std::uint64_t> Publisher::version() const {
  const record::MemberT now = state();
  if (now.offered.empty()) return {};
  return now.offered.back();
}

void Publisher::withdraw(Buffer& buffer) {
  if (!buffer.version) return;
  volume_->leases->withdraw({&buffer.publication, 1}, {patience_, false, buffer.released.hold()});
  const std::lock_guard lock(mutex_);
  std::erase(state_.offered, *buffer.version);
  buffer.version.reset();
}

void Publisher::vacate(Buffer& buffer, const Deadline& deadline) {
  std::optional<Timing> timing;
  if (buffer.version) timing.emplace(volume_->reader_wait);
  withdraw(buffer);
  buffer.released.wait(deadline, "waiting for readers");
}

void Publisher::retract() {
  const Call call(volume_->gate, gate_, longest_call());
  if (options_.copy) return;
  const Turnstile::Turn turn(turnstile_, call.deadline());
  // The registry is not told: a reader that comes now is given a reservation.
  vacate(buffers_[0], call.deadline());
}

void Publisher::rebind(const std::vector<Part>& parts, const Deadline& deadline) {
  check_full_keys(name_, parts);
  auto binding = std::make_shared<Binding>(volume_->endpoint, parts, options_);
  for (Buffer& buffer : buffers_) {
    // Readers of a snapshot keep its memory, and the new binding has its own.
    if (!options_.copy) vacate(buffer, deadline);
    withdraw(buffer);
    buffer = {};
  }
  binding_ = std::move(binding);
}

void Publisher::announce_manifest(const Deadline& deadline) {
  const Manifest& manifest = binding_->manifest();
  if (announced_manifest_ == manifest.id) return;
  const record::MemberT now = state();
  const std::string key = names::manifest(name_, now.run, now.id);
  const bool first = first_announced_.revision == 0;
  registry::Transaction transaction{.writes = {{key, encode(manifest)}}, .patient = first};
  if (first) {
    first_announced_ = volume_->directory->transact(std::move(transaction), deadline);
  } else {
    try_announcing(name_, "the new storage", [&] {
      volume_->directory->transact(std::move(transaction), deadline.within(kAnnounceLimit));
    });
  }
  announced_manifest_ = manifest.id;
}

void Publisher::publish(std::uint64_t version, const CudaStreams& streams) {
  const Call call(volume_->gate, gate_, longest_call());
  const Turnstile::Turn turn(turnstile_, call.deadline());
  check_version(version);
  const std::vector<Part> provided = provider_ ? provider_() : std::vector<Part>{};
  const std::vector<Part>& parts = provider_ ? provided : fixed_parts_;
  if (binding_->is_stale() || (provider_ && !binding_->serves(parts))) {
    rebind(parts, call.deadline());
  }
  announce_manifest(call.deadline());

  const std::uint32_t index = options_.copy && buffers_[1].version < buffers_[0].version ? 1 : 0;
  Buffer& buffer = buffers_.at(index);
  vacate(buffer, call.deadline());
  gpu::await_streams(binding_->gpus(), streams, call.deadline());
  binding_->snapshot(parts, index, *volume_->endpoint.network().reactor);
  auto seals = std::make_shared<Seals>(ManifestPtr(binding_, &binding_->manifest()), index,
                                       *volume_->endpoint.transports());
  if (options_.digest) seals->seal_all();
  buffer.version = version;
  buffer.publication = random_id();
  std::unique_lock lock(mutex_);
  const bool first = std::exchange(state_.since, first_announced_.revision) == 0;
  state_.latest = version;
  state_.offered.push_back(version);
  const record::MemberT now = state_;
  lock.unlock();
  volume_->leases->offer(buffer.publication, {now.id, version, binding_->manifest().id, index},
                         binding_, std::move(seals));
  announce_state(now, first, call.deadline().within(kAnnounceLimit));
}

void Publisher::announce_state(const record::MemberT& state, bool first, const Deadline& deadline) {
  try_announcing(name_, fmt::format("version {}", state.latest), [&] {
    volume_->directory->transact({.writes = {state_record(name_, state)}, .patient = first},
                                 deadline);
    run_recorded_ = run_recorded_ || record_completion(*volume_->directory, name_, state, deadline);
  });
}

void Publisher::wait_pulled(std::int64_t readers, Seconds timeout) {
  const Call call(volume_->gate, gate_, timeout);
  const record::MemberT now = state();
  if (readers < 0) invalid("readers cannot be {}", readers);
  if (readers > kPullsKept) {
    fail(ErrorCode::LimitExceeded, "at most {} readers are counted, not {}", kPullsKept, readers);
  }
  if (now.since == 0) invalid("'{}' has no version to be pulled; publish one first", name_);
  // Each read brings only the records that are new. The first skips those from before this rank,
  // which a named run may have left when it restarted from an earlier version.
  registry::Result seen{.revision = first_announced_.revision, .epoch = first_announced_.epoch};
  std::set<std::string> pulled;
  while (true) {
    const std::vector<registry::Range> reads = {
        {names::pulls(name_, now.run), true, seen.revision}};
    seen = volume_->directory->transact({.reads = reads, .epoch = seen.epoch}, call.deadline());
    for (const registry::Record& record : seen.ranges.front().records) {
      if (record.revision <= first_announced_.revision) continue;  // Restored after a restart.
      if (net::decode<record::PulledT>(record.value).version >= now.latest)
        pulled.insert(record.key);
    }
    if (std::ssize(pulled) >= readers) return;
    volume_->directory->await_change(reads, seen, call.deadline());
    call.deadline().check(
        fmt::format("waiting for readers: {} of {} have pulled version {} of '{}'", pulled.size(),
                    readers, now.latest, name_));
  }
}

void Publisher::close() {
  gate_.close([this] { release(); });
}

void Publisher::release() {
  const record::MemberT now = state();
  for (Buffer& buffer : buffers_) withdraw(buffer);
  volume_->leases->close_member(now.id);
  try {
    leave_run(*volume_->directory, name_, now, Deadline(kLeaveLimit));
  } catch (const Error& error) {
    log(LogLevel::Debug, error.what());
  }
  if (!options_.copy) {
    // The caller may free its memory next, so not even an interrupt ends this wait.
    const InterruptScope uninterruptible([] { return false; });
    buffers_[0].released.wait(Deadline(Seconds::max()), "waiting for readers");
  }
  binding_.reset();
  fixed_parts_.clear();
  provider_ = nullptr;
}

}  // namespace shardwire::engine
