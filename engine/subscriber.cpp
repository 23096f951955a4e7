#include "engine/subscriber.hpp"

#include <algorithm>
#include <utility>

#include "core/random.hpp"
#include "endpoint/reports.hpp"
#include "engine/group.hpp"
#include "engine/names.hpp"
#include "engine/roster.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kRecordLimit{2};
constexpr Seconds kPruningLimit{10};
constexpr std::uint64_t kRecordsPerPruning = 256;

const AllGather* group_of(const PullOptions& options) {
  return options.group ? &options.group : nullptr;
}

bool same_destinations(const std::vector<Part>& left, const std::vector<Part>& right) {
  return std::ranges::equal(left, right, [](const Part& a, const Part& b) {
    return a.tensor.data == b.tensor.data && same_form(a, b);
  });
}

}  // namespace

Subscriber::Subscriber(std::shared_ptr<ClientCore> client, std::string name,
                       std::vector<Part> parts, PartsProvider provider,
                       const SubscribeOptions& options)
    : client_(std::move(client)),
      name_(std::move(name)),
      provider_(std::move(provider)),
      options_(options),
      id_(random_id()) {
  const Call call(client_->gate, kDefaultTimeout);
  names::check(name_, "share name");
  bind(std::move(parts));
  if (options_.reshare) relay_ = std::make_unique<Relay>(*client_, name_, id_, options_.patience);
  presence_.emplace(client_->directory, name_, id_, client_->endpoint.address().id,
                    relay_ ? client_->relay_volume()->endpoint.address().address : "");
}

std::shared_ptr<Call> Subscriber::begin_call(const PullOptions& options) {
  try {
    return std::make_shared<Call>(client_->gate, gate_, options.read.timeout);
  } catch (...) {
    // The other ranks are waiting for this one's vote.
    exchange_votes(group_of(options), {}, std::current_exception());
    throw;
  }
}

void Subscriber::bind(std::vector<Part> parts) {
  if (options_.reshare) std::ranges::stable_sort(parts, {}, &Part::key);
  if (reader_ && same_destinations(parts, parts_)) return;
  std::vector<Request> requests;
  for (const Part& part : parts) {
    names::check(part.key, "key");
    requests.push_back({name_ + '/' + part.key, part.slice, part.tensor, part.global_shape});
  }
  check_destinations(requests);
  reader_ = std::make_unique<ShareReader>(*client_, name_, std::move(requests), options_.strict);
  parts_ = std::move(parts);
  gpus_ = gpus_of(parts_);
  replace_version({});
}

Report Subscriber::pull(const PullOptions& options, const Deadline& deadline) {
  try {
    ReadMeter& meter = client_->pull_meter;
    Report report = meter.traffic.calls.measure([&] { return pull_unnamed(options, deadline); });
    meter.add(report);
    return report;
  } catch (const Error& error) {
    throw in_context(fmt::format("cannot pull '{}'", name_), error);
  }
}

Report Subscriber::pull_unnamed(const PullOptions& options, const Deadline& deadline) {
  const auto start = Clock::now();
  const AllGather* group = group_of(options);
  std::optional<Turnstile::Turn> turn;
  ShareReader::Wanted wanted{
      .min_version = options.version.value_or(options.min_version.value_or(0)),
      .exact = options.version.has_value(),
      .group = group};
  const std::exception_ptr unready = attempt([&] {
    if (options.version && options.min_version) {
      invalid("give version or min_version, not both");
    }
    deadline.check("before the pull could start");
    turn.emplace(turnstile_, deadline);
    if (provider_) bind(provider_());
    gpu::await_streams(gpus_, options.read.streams, deadline);
    if (!relay_) return;
    wanted.neighbours = &relay_->neighbours();
    wanted.neighbours->reset(options.read.verify);
    wanted.own_member = relay_->member();
    wanted.held = relay_->held(options.read.verify);
  });
  const auto ready = Clock::now();
  // This also keeps a rank from holding leases while another has not even called.
  exchange_votes(group, {}, unready);
  Clock::duration waited = group != nullptr ? Clock::now() - ready : Clock::duration{};

  LeaseSet leases(*client_);
  const std::uint64_t version = reader_->acquire(leases, wanted, nullptr, deadline).value();
  waited += reader_->waited();

  Report report = endpoint::empty_report();
  const std::exception_ptr failure = attempt([&] {
    // Others may be reading it, and it cannot have changed.
    if (wanted.held == reader_->edition()) return;
    const auto previous = replace_version({});
    try {
      if (relay_) {
        report = relay_->pull(*reader_, leases, parts_, options.read, start + waited, deadline);
        return;
      }
      const Errand errand = reader_->errand(leases, version);
      report = Reading(*client_, {&errand, 1}, options.read, start + waited, deadline).run();
    } catch (const Error& error) {
      if (!error.partial()) replace_version(previous);
      throw;
    }
  });
  leases.release();
  exchange_votes(group, {}, failure, true);

  report.version = version;
  report.wait_seconds = waited;
  report.missing_keys = reader_->missing_keys();
  {
    const std::lock_guard lock(mutex_);
    version_ = version;
    last_report_ = report;
  }
  record_pulled(version, deadline);
  return report;
}

/// The record is durable: a reader that pulls and exits has still pulled.
void Subscriber::record_pulled(std::uint64_t version, const Deadline& deadline) {
  const registry::Record record{names::pulled(name_, reader_->edition().run, id_),
                                net::encode(record::PulledT{.version = version}), true};
  // The weights are in place, so neither an interrupt nor the registry can fail the pull now.
  const InterruptScope uninterruptible([] { return false; });
  const bool added = std::exchange(recorded_key_, record.key) != record.key;
  try {
    client_->directory->transact({.writes = {record}}, deadline.within(kRecordLimit));
    if (added) {
      client_->directory->prune(names::pulls(name_), kPullsKept, kRecordsPerPruning,
                                deadline.within(kPruningLimit));
    }
  } catch (const Error& error) {
    log(LogLevel::Warning, fmt::format("wait_pulled may miss this pull: {}", error.what()));
  }
}

std::optional<std::uint64_t> Subscriber::replace_version(std::optional<std::uint64_t> version) {
  const std::lock_guard lock(mutex_);
  return std::exchange(version_, version);
}

std::optional<std::uint64_t> Subscriber::version() const {
  const std::lock_guard lock(mutex_);
  return version_;
}

std::string Subscriber::explain() const {
  const std::lock_guard lock(mutex_);
  if (!last_report_) return fmt::format("'{}' has not been pulled yet\n", name_);
  return fmt::format("'{}' version {}\n{}", name_, last_report_->version,
                     shardwire::explain(*last_report_));
}

void Subscriber::retract() {
  const Call call(client_->gate, gate_, options_.patience + kDefaultTimeout);
  const Turnstile::Turn turn(turnstile_, call.deadline());
  if (relay_) relay_->retract(call.deadline());
}

void Subscriber::close() {
  gate_.close([this] {
    presence_.reset();
    relay_.reset();
    reader_.reset();
    parts_.clear();
    provider_ = nullptr;
  });
}

}  // namespace shardwire::engine
