#include "engine/read/read_attempt.hpp"

#include <algorithm>
#include <utility>

#include "core/log.hpp"
#include "core/random.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kSilenceCheckPeriod{0.1};

/// Whether another source could do better.
bool is_fault_of_source(const Error& error) {
  const ErrorCode code = error.code();
  return code == ErrorCode::PeerLost || code == ErrorCode::Timeout ||
         code == ErrorCode::VersionRevoked || transport::is_transport_failure(error);
}

}  // namespace

std::vector<Need> Reading::ReadAttempt::SourceRead::needs() const {
  std::vector<Need> needs;
  for (Piece& piece : source().pieces()) needs.push_back({piece.target, std::move(piece.part)});
  return needs;
}

Reading::ReadAttempt::ReadAttempt(Reading& reading, std::span<const PendingPlan> plans)
    : reading_(reading),
      deadline_(reading.deadline_),
      fills_(plans.front().plan->purpose() == ReadPlan::Purpose::Fill),
      triage_{reading.context_.failover_after,
              [this](const datapath::PeerBatch& batch, const Error& error) {
                return drops(*read_of_.at(&batch), error);
              }} {
  for (const PendingPlan& pending : plans) {
    for (std::size_t i = 0; i < pending.plan->sources().size(); ++i) {
      reads_.push_back({&pending, i, &pending.leased->leases->at(pending.plan->sources()[i])});
    }
  }
  // Readers start at different sources, so that none is a hot spot.
  if (reads_.empty()) return;
  const std::size_t first = mix_bits(reading.context_.data_path.address().id) % reads_.size();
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
  bind();
  const bool verifies = fills_ && reading_.options_.verify;
  const Answers digests;
  if (verifies) ask_for_digests(digests);
  move();
  if (verifies) gather_digests(digests);
  prove();
  for (SourceRead* read : moved_) count(*read);
  if (fills_) reading_.add_traffic(moved_traffic_);
  return replacements();
}

void Reading::ReadAttempt::lease() {
  const Answers answers;
  for (SourceRead& read : reads_) {
    const std::uint64_t version = read.pending->leased->version;
    if (!read.lease->covers(read.source(), version) || !read.lease->has_arrived(read.source())) {
      read.lease->ask(read.source(), version, expect(answers, read));
    }
  }
  // A worker that is held up by its own source gives up on that first.
  const Seconds limit = triage_.silence_limit * (reading_.heartbeat_ ? 2 : 1);
  collect(answers, limit, [&](SourceRead& read, std::size_t, const net::Reply& reply) {
    const std::uint64_t version = read.pending->leased->version;
    read.lease->accept(reply);
    if (!read.lease->covers(read.source(), version)) {
      fail(ErrorCode::VersionRevoked, "the replica at {} no longer offers this version; read again",
           read.source().owner.address);
    }
    if (!read.lease->has_arrived(read.source())) {
      read.lease->ask(read.source(), version, expect(answers, read));
    }
  });
}

void Reading::ReadAttempt::bind() {
  for (SourceRead* read : remaining()) {
    heartbeat();
    read->batch = &read->pending->plan->batch(read->number, read->lease->state().buffer);
    for (datapath::PeerBatch* batch : {&read->lease->generation_read(), read->batch}) {
      read_of_[batch] = read;
      const auto step = [&](const Deadline& limit) { batch->bind(limit); };
      if (!triage_.survives(*batch, deadline_, step)) break;
    }
  }
}

/// First, so that the owners work on them while the bytes move.
void Reading::ReadAttempt::ask_for_digests(const Answers& answers) {
  for (SourceRead* read : remaining()) {
    read->verification.emplace(read->source(), *read->pending->plan->destinations());
    for (auto& [first_piece, request] : read->verification->requests(read->lease->id())) {
      read->lease->peer().call(wire::Verb::Digest, std::move(request),
                               expect(answers, *read, first_piece));
    }
  }
}

void Reading::ReadAttempt::gather_digests(const Answers& answers) {
  for (SourceRead* read : remaining()) {
    read->verification->measure([this] {
      deadline_.check("verifying");
      heartbeat();
    });
  }
  collect(answers, triage_.silence_limit,
          [](SourceRead& read, std::size_t first, const net::Reply& reply) {
            read.verification->accept(first, reply);
          });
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
  moved_traffic_ =
      datapath::transfer(reading_.context_.data_path, batches, deadline_, progress, triage_);
  const auto writes = [](const datapath::PeerBatch* batch) { return batch->useful_bytes() > 0; };
  if (fills_ && std::ranges::any_of(batches, writes)) reading_.touched_ = true;
  moved_ = remaining();
}

void Reading::ReadAttempt::prove() {
  const Answers confirmations;
  std::set<SourceRead*> awaited;
  std::vector<datapath::PeerBatch*> words;
  for (SourceRead* read : remaining()) {
    words.push_back(&read->lease->generation_read());
    if (!read->lease->state().can_change) continue;
    const wire::ConfirmT request{.lease = read->lease->id(),
                                 .first_entry = read->source().first_entry,
                                 .end_entry = read->source().entries_needed};
    read->lease->peer().call(wire::Verb::Confirm, net::encode(request),
                             confirmations.handler({read, 0}));
    awaited.insert(read);
  }
  try {
    datapath::transfer(reading_.context_.data_path, words, deadline_, {}, triage_);
  } catch (const Error& error) {
    throw Error(error.code(), error.what());  // A word is no destination.
  }
  for (SourceRead* read : remaining()) or_drop(*read, [&] { read->lease->check_generation(); });
  gather_confirmations(confirmations, std::move(awaited));
}

/// An owner that is frozen changes nothing, and a read that it has leased does not depend on it. So
/// where there is no answer, the check at the start of the lease stands.
void Reading::ReadAttempt::gather_confirmations(const Answers& answers,
                                                std::set<SourceRead*> awaited) {
  std::erase_if(awaited, [](const SourceRead* read) { return read->dropped; });
  for (auto heard_at = Clock::now(); !awaited.empty();) {
    const std::string& address = (*awaited.begin())->source().owner.address;
    if (const auto answer = answers.try_pop(deadline_.within(kSilenceCheckPeriod))) {
      heard_at = Clock::now();
      SourceRead& read = *answer->first.first;
      if (awaited.erase(&read) > 0)
        or_drop(read, [&] { static_cast<void>(answer->second.body()); });
    } else if (Clock::now() - heard_at >= triage_.silence_limit) {
      log(LogLevel::Warning, fmt::format("the volume at {} has not confirmed a read", address));
      return;
    } else {
      deadline_.check("waiting for the volume at " + address);
      heartbeat();
    }
  }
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
    reading_.proven_bytes_ += bytes;
  } else {
    const std::vector<std::uint64_t>& sums = read.batch->digests();
    for (std::size_t i = 0; i < sums.size(); ++i) {
      reading_.sums_[read.source().target_of(i)] += sums[i];
    }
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

net::Connection::ReplyHandler Reading::ReadAttempt::expect(const Answers& answers, SourceRead& read,
                                                           std::size_t number) {
  ++read.replies_awaited;
  ++replies_awaited_;
  return answers.handler({&read, number});
}

void Reading::ReadAttempt::collect(const Answers& answers, Seconds silence_limit,
                                   const TakeReply& take) {
  for (SourceRead& read : reads_) read.heard_at = Clock::now();
  for (bool stuck = false; replies_awaited_ > 0;) {
    if (!stuck) heartbeat();
    const Deadline period = deadline_.within(kSilenceCheckPeriod);
    while (replies_awaited_ > 0) {
      // Even past the period, what has come is taken first: this thread may have been the slow one.
      const auto answer = answers.try_pop(period);
      if (!answer) break;
      SourceRead& read = *answer->first.first;
      if (read.dropped) continue;
      --read.replies_awaited;
      --replies_awaited_;
      read.heard_at = Clock::now();
      stuck = false;
      or_drop(read, [&] { take(read, answer->first.second, answer->second); });
    }
    if (!notice_silences(silence_limit)) stuck = true;
  }
}

bool Reading::ReadAttempt::notice_silences(Seconds limit) {
  bool replaced = true;
  for (SourceRead& read : reads_) {
    if (read.replies_awaited == 0) continue;
    const datapath::PeerAddress& owner = read.source().owner;
    deadline_.check("waiting for the volume at " + owner.address);
    if (Clock::now() - read.heard_at < limit) continue;
    read.heard_at = Clock::now();
    const auto silence = datapath::Triage{limit}.silence_of(owner);
    replaced = drops(read, silence) && replaced;
  }
  return replaced;
}

void Reading::ReadAttempt::heartbeat() const {
  if (reading_.heartbeat_) reading_.heartbeat_();
}

void Reading::ReadAttempt::or_drop(SourceRead& read, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    if (!drops(read, error)) throw;
  }
}

bool Reading::ReadAttempt::drops(SourceRead& read, const Error& cause) {
  const PlanSource& source = read.source();
  // Damage is for the caller to hear of, but its next read turns to another source.
  if (cause.code() == ErrorCode::VerifyFailed) reading_.context_.suspects.add(source.owner.id);
  if (!is_fault_of_source(cause)) return false;
  const bool silent = cause.code() == ErrorCode::Timeout;
  const bool lost = read.lease->peer().lost();
  if (silent || lost) reading_.context_.suspects.add(source.owner.id);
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
    if (silent) return false;
    throw Error(failure_.value_or(error));
  }
  log(LogLevel::Warning, fmt::format("going on with a replica: {}", error.what()));
  (silent ? reading_.silent_ : reading_.failed_).insert(source.id());
  ++reading_.failovers_;
  ++reading_.context_.failovers;
  if (!failure_) failure_ = error;
  read.dropped = true;
  replies_awaited_ -= std::exchange(read.replies_awaited, 0);
  return true;
}

}  // namespace shardwire::engine
