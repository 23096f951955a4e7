#include "engine/read/read_attempt.hpp"

#include <algorithm>
#include <utility>

#include "core/log.hpp"

namespace shardwire::engine {

std::vector<Need> Reading::ReadAttempt::SourceRead::needs() const {
  std::vector<Need> needs;
  for (const Piece& piece : source().pieces()) needs.push_back({piece.target, *piece.part});
  return needs;
}

Reading::ReadAttempt::ReadAttempt(Reading& reading, std::span<const PendingPlan> plans)
    : reading_(reading),
      deadline_(reading.deadline_),
      fills_(plans.front().plan->purpose() == ReadPlan::Purpose::Fill),
      failover_{reading.context_.failover_after,
                [this](const datapath::PeerBatch& batch, const datapath::SourceFailure& failure) {
                  return drops(*read_of_.at(&batch), failure);
                }} {
  for (const PendingPlan& pending : plans) {
    for (std::size_t i = 0; i < pending.plan->sources().size(); ++i) {
      reads_.push_back({&pending, i, &pending.leased->leases->at(pending.plan->sources()[i])});
    }
  }
  // Readers start at different sources, so that none is a hot spot.
  if (reads_.empty()) return;
  const std::size_t first = static_cast<std::uint64_t>(data_path_.address().id) % reads_.size();
  std::ranges::rotate(reads_, reads_.begin() + static_cast<std::ptrdiff_t>(first));
}

/// However it ends, a plan keeps no memory of the owners, who may be waiting to free it.
Reading::ReadAttempt::~ReadAttempt() {
  for (const SourceRead& read : reads_) {
    if (read.batch != nullptr) read.batch->rest();
  }
}

std::vector<Reading::PendingPlan> Reading::ReadAttempt::run() {
  lease();
  fetch_places();
  connect();
  const bool verifies = fills_ && reading_.options_.verify;
  datapath::Requests digests(data_path_);
  if (verifies) ask_for_digests(digests);
  move();
  if (verifies) gather_digests(digests);
  prove();
  for (SourceRead* read : moved_) count(*read);
  if (fills_) reading_.add_traffic(moved_traffic_);
  return replacements();
}

void Reading::ReadAttempt::lease() {
  datapath::Requests requests(data_path_);
  for (SourceRead& read : reads_) {
    const bool covered = read.lease->covers(read.source(), read.pending->leased->version);
    if (!covered || !read.lease->has_arrived(read.source())) ask_for_lease(requests, read);
  }
  // A worker that is held up by its own source gives up on that first.
  requests.wait(failover_.silence_limit * (reading_.heartbeat_ ? 2 : 1), deadline_,
                reading_.heartbeat_);
}

void Reading::ReadAttempt::ask_for_lease(datapath::Requests& requests, SourceRead& read) {
  const std::uint64_t version = read.pending->leased->version;
  const auto on_reply = [this, &requests, &read, version](const net::Reply& reply) {
    read.lease->accept(reply);
    if (!read.lease->covers(read.source(), version)) {
      fail(ErrorCode::VersionRevoked, "the replica at {} no longer offers this version; read again",
           read.source().owner.address);
    }
    if (!read.lease->has_arrived(read.source())) ask_for_lease(requests, read);
  };
  const bool arriving = read.lease->state().arriving;
  Request request = for_source(read, read.lease->request(read.source(), version), on_reply);
  request.on_silence = [this, &read, arriving](const datapath::SourceFailure& silence) {
    // A worker whose own pull is stuck answers as soon as the lease ends, which proves nothing.
    if (arriving) data_path_.health().mark_failed(read.source().owner.id);
    return !drops(read, silence);
  };
  requests.send(std::move(request));
}

/// From relays, from replicas that take over, and for a new buffer. The others were asked before
/// they were leased.
void Reading::ReadAttempt::fetch_places() {
  PlaceCache& places = reading_.context_.places;
  datapath::Requests requests(data_path_);
  for (SourceRead* read : remaining()) {
    const ManifestPtr& manifest = read->source().manifests.front();
    if (places.known_buffers(*manifest) > read->lease->state().buffer) continue;
    requests.send(for_source(*read, PlaceCache::request(read->lease->peer(), *manifest),
                             [&places, &manifest](const net::Reply& reply) {
                               if (places.accept(manifest, reply)) return;
                               fail(ErrorCode::VersionRevoked,
                                    "the volume at {} no longer offers this version; read again",
                                    manifest->owner.address);
                             }));
  }
  requests.wait(failover_.silence_limit, deadline_, reading_.heartbeat_);
}

/// The generation word's read too, so that nothing after this needs the owner's CPU.
void Reading::ReadAttempt::connect() {
  std::vector<datapath::PeerBatch*> batches;
  for (SourceRead* read : remaining()) {
    const LeasedPlan& leased = *read->pending->leased;
    const wire::LeaseStateT& state = read->lease->state();
    const auto bases =
        fills_ && leased.base ? read->lease->versions_since(*leased.base) : std::nullopt;
    read->batch = &read->pending->plan->batch(read->number, state.buffer, bases.has_value());
    if (bases) read->batch->expect({state.changes, *bases, leased.version_tag}, leased.marked);
    for (datapath::PeerBatch* batch : {&read->lease->generation_read(), read->batch}) {
      read_of_[batches.emplace_back(batch)] = read;
    }
  }
  heartbeat();
  datapath::connect(data_path_, batches, deadline_, failover_);
  heartbeat();
}

/// First, so that the owners work on them while the bytes move.
void Reading::ReadAttempt::ask_for_digests(datapath::Requests& requests) {
  for (SourceRead* read : remaining()) {
    read->verification.emplace(read->source(), *read->pending->plan->destinations());
    for (auto& [first_piece, body] : read->verification->requests(read->lease->id())) {
      requests.send(for_source(*read, {read->lease->peer(), wire::Verb::Digest, std::move(body)},
                               [read, first = first_piece](const net::Reply& reply) {
                                 read->verification->accept(first, reply);
                               }));
    }
  }
}

void Reading::ReadAttempt::gather_digests(datapath::Requests& requests) {
  for (SourceRead* read : remaining()) {
    read->verification->measure([this] {
      deadline_.check("verifying");
      heartbeat();
    });
  }
  requests.wait(failover_.silence_limit, deadline_, reading_.heartbeat_);
}

void Reading::ReadAttempt::move() {
  std::vector<datapath::PeerBatch*> batches;
  for (const SourceRead* read : remaining()) batches.push_back(read->batch);
  datapath::Progress progress;
  if (fills_ && (reading_.options_.progress || reading_.heartbeat_)) {
    progress = [this](std::uint64_t done, std::uint64_t) {
      heartbeat();
      if (!reading_.options_.progress) return;
      reading_.options_.progress(reading_.proven_bytes_ + done, reading_.total_bytes_);
    };
  }
  if (fills_ && !reading_.filling_since_) reading_.filling_since_ = Clock::now();
  moved_traffic_ = datapath::transfer(data_path_, batches, deadline_, progress, failover_);
  const auto writes = [](const datapath::PeerBatch* batch) { return batch->useful_bytes() > 0; };
  if (fills_ && std::ranges::any_of(batches, writes)) reading_.touched_ = true;
  moved_ = remaining();
}

void Reading::ReadAttempt::prove() {
  datapath::Requests confirmations(data_path_);
  std::vector<datapath::PeerBatch*> words;
  for (SourceRead* read : remaining()) {
    words.push_back(&read->lease->generation_read());
    if (!read->lease->state().can_change) continue;
    const wire::ConfirmT body{.lease = read->lease->id(),
                              .first_entry = read->source().first_entry,
                              .end_entry = read->source().entries_needed};
    Request request =
        for_source(*read, {read->lease->peer(), wire::Verb::Confirm, net::encode(body)},
                   [](const net::Reply& reply) { static_cast<void>(reply.body()); });
    // An owner that is frozen changes nothing, so the check at the start of the lease stands.
    request.on_silence = [](const datapath::SourceFailure& silence) {
      log(LogLevel::Warning, fmt::format("a read is not confirmed: {}", silence.error.what()));
      return false;
    };
    confirmations.send(std::move(request));
  }
  try {
    datapath::transfer(data_path_, words, deadline_, {}, failover_);
  } catch (const Error& error) {
    throw Error(error.code(), error.what());  // A word is no destination.
  }
  for (SourceRead* read : remaining()) or_drop(*read, [&] { read->lease->check_generation(); });
  confirmations.wait(failover_.silence_limit, deadline_, reading_.heartbeat_);
}

void Reading::ReadAttempt::count(SourceRead& read) {
  auto bytes = static_cast<std::uint64_t>(read.batch->useful_bytes());
  if (read.dropped) {
    // It has sent all its bytes, but they were of no use.
    for (SourceTraffic& traffic : moved_traffic_.sources) {
      if (traffic.source != read.source().owner.address) continue;
      const std::uint64_t wasted = std::min(bytes, traffic.useful_bytes);
      traffic.useful_bytes -= wasted;
      bytes -= wasted;
    }
  } else if (fills_) {
    if (read.verification) or_drop(read, [&] { read.verification->conclude(reading_.sums_); });
    if (!read.dropped) read.batch->keep_step_digests();
    reading_.proven_bytes_ += bytes;
  } else {
    for (const auto& [target, sum] : read.batch->digests()) reading_.sums_[target] += sum;
  }
}

std::vector<Reading::PendingPlan> Reading::ReadAttempt::replacements() {
  std::map<const PendingPlan*, std::vector<Need>> lost;
  for (const SourceRead& read : reads_) {
    if (read.dropped) std::ranges::move(read.needs(), std::back_inserter(lost[read.pending]));
  }
  std::vector<PendingPlan> plans;
  plans.reserve(lost.size());
  try {
    for (const auto& [pending, needs] : lost) {
      plans.push_back(reading_.plan(*pending->leased, pending->plan->purpose(), needs));
      ++reading_.context_.plans_built;
    }
  } catch (const Error& error) {
    throw Error(error.code() == ErrorCode::Incomplete ? failure() : error);
  }
  return plans;
}

std::vector<Reading::ReadAttempt::SourceRead*> Reading::ReadAttempt::remaining() {
  std::vector<SourceRead*> reads;
  for (SourceRead& read : reads_) {
    if (!read.dropped) reads.push_back(&read);
  }
  return reads;
}

Reading::ReadAttempt::Request Reading::ReadAttempt::for_source(SourceRead& read, Request request,
                                                               OnReply on_reply) {
  request.on_reply = [this, &read, on_reply = std::move(on_reply)](const net::Reply& reply) {
    or_drop(read, [&] { on_reply(reply); });
  };
  request.on_silence = [this, &read](const auto& silence) { return !drops(read, silence); };
  request.abandoned = &read.dropped;
  return request;
}

void Reading::ReadAttempt::heartbeat() const {
  if (reading_.heartbeat_) reading_.heartbeat_();
}

void Reading::ReadAttempt::or_drop(SourceRead& read, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    if (!drops(read, {error})) throw;
  }
}

bool Reading::ReadAttempt::drops(SourceRead& read, const datapath::SourceFailure& failure) {
  if (read.dropped) return true;
  const PlanSource& source = read.source();
  const auto& [cause, silent] = failure;
  const bool lost = read.lease->peer()->lost();
  // Damage is for the caller to hear of, but its next read turns to another source.
  if (lost || cause.code() == ErrorCode::VerifyFailed)
    data_path_.health().mark_failed(source.owner.id);
  if (!silent && transport::recovery_for(cause) == transport::Recovery::None) return false;
  // Its leases and regions went with the connection, so a refusal of those says nothing new.
  const Error error =
      lost && cause.code() == ErrorCode::VersionRevoked
          ? make_error(ErrorCode::PeerLost, "lost the volume at {} mid-read", source.owner.address)
          : cause;

  SourceIds without = silent ? reading_.silent_ : SourceIds{};
  without.insert(source.id());
  try {
    reading_.plan(*read.pending->leased, read.pending->plan->purpose(), read.needs(), without);
  } catch (const Error& refusal) {
    if (refusal.code() != ErrorCode::Incomplete) throw;
    if (!silent) throw Error(failure_.value_or(error));
    log(LogLevel::Warning, fmt::format("waiting on, with no replica: {}", error.what()));
    return false;
  }
  log(LogLevel::Warning, fmt::format("going on with a replica: {}", error.what()));
  (silent ? reading_.silent_ : reading_.failed_).insert(source.id());
  ++reading_.failovers_;
  ++reading_.context_.failovers;
  if (!failure_) failure_ = error;
  read.dropped = true;
  return true;
}

}  // namespace shardwire::engine
