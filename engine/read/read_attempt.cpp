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

std::vector<Need> Reading::Round::Leg::needs() const {
  std::vector<Need> needs;
  for (Piece& piece : supplier().pieces()) needs.push_back({piece.target, std::move(piece.part)});
  return needs;
}

Reading::Round::Round(Reading& reading, std::span<const Job> jobs)
    : reading_(reading),
      deadline_(reading.deadline_),
      fills_(jobs.front().plan->purpose() == ReadPlan::Purpose::Fill),
      triage_{reading.client_.failover_after,
              [this](const datapath::Batch& batch, const Error& error) {
                return drops(*leg_of_.at(&batch), error);
              }} {
  for (const Job& job : jobs) {
    for (std::size_t i = 0; i < job.plan->suppliers().size(); ++i) {
      legs_.push_back({&job, i, &job.errand->leases->at(job.plan->suppliers()[i])});
    }
  }
  // Readers start at different sources, so that none is a hot spot.
  if (legs_.empty()) return;
  const std::size_t first = mix_bits(reading.client_.endpoint.address().id) % legs_.size();
  std::ranges::rotate(legs_, legs_.begin() + static_cast<std::ptrdiff_t>(first));
}

/// However it ends, a plan keeps no memory of the owners, who may be waiting to free it.
Reading::Round::~Round() {
  for (const Leg& leg : legs_) {
    if (leg.batch != nullptr) leg.batch->rest();
  }
}

std::vector<Reading::Job> Reading::Round::run() {
  lease();
  bind();
  const bool verifies = fills_ && reading_.options_.verify;
  const Answers digests;
  if (verifies) ask_for_digests(digests);
  move();
  if (verifies) gather_digests(digests);
  prove();
  for (Leg* leg : moved_) count(*leg);
  if (fills_) reading_.add_traffic(moved_traffic_);
  return replacements();
}

void Reading::Round::lease() {
  const Answers answers;
  for (Leg& leg : legs_) {
    const std::uint64_t version = leg.job->errand->version;
    if (!leg.lease->covers(leg.supplier(), version) || !leg.lease->has_arrived(leg.supplier())) {
      leg.lease->ask(leg.supplier(), version, expect(answers, leg));
    }
  }
  // A worker that is held up by its own source gives up on that first.
  const Seconds limit = triage_.silence_limit * (reading_.pulse_ ? 2 : 1);
  collect(answers, limit, [&](Leg& leg, std::size_t, const net::Reply& reply) {
    const std::uint64_t version = leg.job->errand->version;
    leg.lease->accept(reply);
    if (!leg.lease->covers(leg.supplier(), version)) {
      fail(ErrorCode::VersionRevoked, "the replica at {} no longer offers this version; read again",
           leg.supplier().owner.address);
    }
    if (!leg.lease->has_arrived(leg.supplier())) {
      leg.lease->ask(leg.supplier(), version, expect(answers, leg));
    }
  });
}

void Reading::Round::bind() {
  for (Leg* leg : standing()) {
    pulse();
    leg->batch = &leg->job->plan->batch(leg->number, leg->lease->state().buffer);
    for (datapath::Batch* batch : {&leg->lease->generation_read(), leg->batch}) {
      leg_of_[batch] = leg;
      const auto step = [&](const Deadline& limit) { batch->bind(limit); };
      if (!triage_.survives(*batch, deadline_, step)) break;
    }
  }
}

/// First, so that the owners work on them while the bytes move.
void Reading::Round::ask_for_digests(const Answers& answers) {
  for (Leg* leg : standing()) {
    leg->verification.emplace(leg->supplier(), *leg->job->plan->destinations());
    for (auto& [first_piece, request] : leg->verification->requests(leg->lease->id())) {
      leg->lease->peer().call(wire::Verb::Digest, std::move(request),
                              expect(answers, *leg, first_piece));
    }
  }
}

void Reading::Round::gather_digests(const Answers& answers) {
  for (Leg* leg : standing()) {
    leg->verification->measure([this] {
      deadline_.check("verifying");
      pulse();
    });
  }
  collect(answers, triage_.silence_limit, [](Leg& leg, std::size_t first, const net::Reply& reply) {
    leg.verification->accept(first, reply);
  });
}

void Reading::Round::move() {
  std::vector<datapath::Batch*> batches;
  for (const Leg* leg : standing()) batches.push_back(leg->batch);
  datapath::Progress progress;
  if (fills_ && (reading_.options_.progress || reading_.pulse_)) {
    progress = [this](std::uint64_t done, std::uint64_t) {
      pulse();
      if (!reading_.options_.progress) return;
      reading_.options_.progress(reading_.proven_bytes_ + done, reading_.total_bytes_);
    };
  }
  if (fills_ && !reading_.filling_since_) reading_.filling_since_ = Clock::now();
  moved_traffic_ =
      datapath::transfer(reading_.client_.endpoint, batches, deadline_, progress, triage_);
  const auto writes = [](const datapath::Batch* batch) { return batch->useful_bytes() > 0; };
  if (fills_ && std::ranges::any_of(batches, writes)) reading_.touched_ = true;
  moved_ = standing();
}

void Reading::Round::prove() {
  const Answers confirmations;
  std::set<Leg*> awaited;
  std::vector<datapath::Batch*> words;
  for (Leg* leg : standing()) {
    words.push_back(&leg->lease->generation_read());
    if (!leg->lease->state().can_change) continue;
    const wire::ConfirmT request{.lease = leg->lease->id(),
                                 .first_entry = leg->supplier().first_entry,
                                 .end_entry = leg->supplier().entries_needed};
    leg->lease->peer().call(wire::Verb::Confirm, net::encode(request),
                            confirmations.handler({leg, 0}));
    awaited.insert(leg);
  }
  try {
    datapath::transfer(reading_.client_.endpoint, words, deadline_, {}, triage_);
  } catch (const Error& error) {
    throw Error(error.code(), error.what());  // A word is no destination.
  }
  for (Leg* leg : standing()) or_drop(*leg, [&] { leg->lease->check_generation(); });
  gather_confirmations(confirmations, std::move(awaited));
}

/// An owner that is frozen changes nothing, and a read that it has leased does not depend on it. So
/// where there is no answer, the check at the start of the lease stands.
void Reading::Round::gather_confirmations(const Answers& answers, std::set<Leg*> awaited) {
  std::erase_if(awaited, [](const Leg* leg) { return leg->dropped; });
  for (auto heard_at = Clock::now(); !awaited.empty();) {
    const std::string& address = (*awaited.begin())->supplier().owner.address;
    if (const auto answer = answers.try_pop(deadline_.within(kSilenceCheckPeriod))) {
      heard_at = Clock::now();
      Leg& leg = *answer->first.first;
      if (awaited.erase(&leg) > 0) or_drop(leg, [&] { static_cast<void>(answer->second.body()); });
    } else if (Clock::now() - heard_at >= triage_.silence_limit) {
      log(LogLevel::Warning, fmt::format("the volume at {} has not confirmed a read", address));
      return;
    } else {
      deadline_.check("waiting for the volume at " + address);
      pulse();
    }
  }
}

void Reading::Round::count(Leg& leg) {
  auto bytes = static_cast<std::uint64_t>(leg.batch->useful_bytes());
  if (leg.dropped) {
    // It has sent all its bytes, but they were of no use.
    for (SourceTraffic& traffic : moved_traffic_.sources) {
      if (traffic.source != leg.supplier().owner.address) continue;
      const std::uint64_t wasted = std::min(bytes, traffic.useful_bytes);
      traffic.useful_bytes -= wasted;
      bytes -= wasted;
    }
  } else if (fills_) {
    if (leg.verification) or_drop(leg, [&] { leg.verification->conclude(reading_.sums_); });
    reading_.proven_bytes_ += bytes;
  } else {
    const std::vector<std::uint64_t>& sums = leg.batch->digests();
    for (std::size_t i = 0; i < sums.size(); ++i) {
      reading_.sums_[leg.supplier().target_of(i)] += sums[i];
    }
  }
}

std::vector<Reading::Job> Reading::Round::replacements() {
  std::map<const Job*, std::vector<Need>> lost;
  for (const Leg& leg : legs_) {
    if (leg.dropped) std::ranges::move(leg.needs(), std::back_inserter(lost[leg.job]));
  }
  std::vector<Job> jobs;
  jobs.reserve(lost.size());
  try {
    for (const auto& [job, needs] : lost) {
      jobs.push_back(reading_.plan(*job->errand, job->plan->purpose(), needs));
    }
  } catch (const Error& error) {
    throw Error(error.code() == ErrorCode::Incomplete ? failure() : error);
  }
  return jobs;
}

std::vector<Reading::Round::Leg*> Reading::Round::standing() {
  std::vector<Leg*> legs;
  for (Leg& leg : legs_) {
    if (!leg.dropped) legs.push_back(&leg);
  }
  return legs;
}

net::Connection::ReplyHandler Reading::Round::expect(const Answers& answers, Leg& leg,
                                                     std::size_t number) {
  ++leg.replies_awaited;
  ++replies_awaited_;
  return answers.handler({&leg, number});
}

void Reading::Round::collect(const Answers& answers, Seconds silence_limit, const TakeReply& take) {
  for (Leg& leg : legs_) leg.heard_at = Clock::now();
  for (bool stuck = false; replies_awaited_ > 0;) {
    if (!stuck) pulse();
    const Deadline period = deadline_.within(kSilenceCheckPeriod);
    while (replies_awaited_ > 0) {
      // Even past the period, what has come is taken first: this thread may have been the slow one.
      const auto answer = answers.try_pop(period);
      if (!answer) break;
      Leg& leg = *answer->first.first;
      if (leg.dropped) continue;
      --leg.replies_awaited;
      --replies_awaited_;
      leg.heard_at = Clock::now();
      stuck = false;
      or_drop(leg, [&] { take(leg, answer->first.second, answer->second); });
    }
    if (!notice_silences(silence_limit)) stuck = true;
  }
}

bool Reading::Round::notice_silences(Seconds limit) {
  bool replaced = true;
  for (Leg& leg : legs_) {
    if (leg.replies_awaited == 0) continue;
    const datapath::PeerAddress& owner = leg.supplier().owner;
    deadline_.check("waiting for the volume at " + owner.address);
    if (Clock::now() - leg.heard_at < limit) continue;
    leg.heard_at = Clock::now();
    const auto silence = datapath::Triage{limit}.silence_of(owner);
    replaced = drops(leg, silence) && replaced;
  }
  return replaced;
}

void Reading::Round::pulse() const {
  if (reading_.pulse_) reading_.pulse_();
}

void Reading::Round::or_drop(Leg& leg, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error& error) {
    if (!drops(leg, error)) throw;
  }
}

bool Reading::Round::drops(Leg& leg, const Error& cause) {
  const ReadPlan::Supplier& supplier = leg.supplier();
  // Damage is for the caller to hear of, but its next read turns to another source.
  if (cause.code() == ErrorCode::VerifyFailed) reading_.client_.suspects.add(supplier.owner.id);
  if (!is_fault_of_source(cause)) return false;
  const bool silent = cause.code() == ErrorCode::Timeout;
  const bool lost = leg.lease->peer().lost();
  if (silent || lost) reading_.client_.suspects.add(supplier.owner.id);
  // Its leases and regions went with the connection, so a refusal of those says nothing new.
  const Error error = lost && cause.code() == ErrorCode::VersionRevoked
                          ? make_error(ErrorCode::PeerLost, "lost the volume at {} mid-read",
                                       supplier.owner.address)
                          : cause;

  Suppliers without = silent ? reading_.silent_ : Suppliers{};
  without.insert(supplier.id());
  try {
    reading_.plan(*leg.job->errand, leg.job->plan->purpose(), leg.needs(), without);
  } catch (const Error& refusal) {
    if (refusal.code() != ErrorCode::Incomplete) throw;
    if (silent) return false;
    throw Error(failure_.value_or(error));
  }
  log(LogLevel::Warning, fmt::format("going on with a replica: {}", error.what()));
  (silent ? reading_.silent_ : reading_.failed_).insert(supplier.id());
  ++reading_.failovers_;
  ++reading_.client_.failovers;
  if (!failure_) failure_ = error;
  leg.dropped = true;
  replies_awaited_ -= std::exchange(leg.replies_awaited, 0);
  return true;
}

}  // namespace shardwire::engine
