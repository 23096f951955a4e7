#include "engine/client/subscriber.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/limits.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "datapath/reports.hpp"
#include "engine/read/group.hpp"
#include "engine/records/key_names.hpp"
#include "engine/records/record_keys.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {
namespace {

constexpr Seconds kNameLookupLimit{0.3};

bool is_poll(const PullOptions& options) {
  return options.read.timeout == Seconds{0};
}

bool same_destinations(const std::vector<Part>& left, const std::vector<Part>& right) {
  return std::ranges::equal(left, right, [](const Part& a, const Part& b) {
    return a.tensor.data == b.tensor.data && same_form(a, b) && !b.tensor.tracking.has_moved();
  });
}

std::vector<std::size_t> ties_of(const std::vector<Part>& parts) {
  return find_aliases(footprints_of(parts));
}

StagedParts::Rules staging_rules(const ReadContext& context, const SubscribeOptions& options) {
  const std::int64_t bytes = options.staging_bytes.value_or(context.staging_bytes);
  if (bytes < kKiB) invalid("staging_bytes must be {} or more, not {}", kKiB, bytes);
  return {options.cast, bytes, !options.staging_bytes, options.reshare};
}

}  // namespace

Subscriber::Subscriber(std::shared_ptr<ClientCore> client, std::string name,
                       std::vector<Part> parts, PartsProvider provider, SubscribeOptions options)
    : client_(std::move(client)),
      name_(std::move(name)),
      provider_(std::move(provider)),
      options_(std::move(options)),
      id_{random_id()} {
  const Call call(client_->calls, kDefaultTimeout);
  record_keys::check(name_, "share name");
  if (options_.on_keys && !provider_) invalid("on_keys needs a provider, to give the parts");
  view_kept_ = client_->catalog.keep(name_);
  rules_ = staging_rules(*client_, options_);
  live_.reader = std::make_unique<ShareReader>(*client_, name_, options_.strict, rules_);
  bind(std::move(parts));
  if (options_.reshare) relay_ = std::make_unique<Relay>(*client_, name_, id_, options_.patience);
  records_.emplace(client_->directory, name_, id_, client_->data_path.address().id,
                   relay_ ? client_->relay_volume()->data_path.address().address : "");
}

std::shared_ptr<Call> Subscriber::begin_call(const PullOptions& options) {
  try {
    auto call = std::make_shared<Call>(client_->calls, calls_,
                                       is_poll(options) ? kDefaultTimeout : options.read.timeout);
    const std::lock_guard lock(mutex_);
    std::erase_if(pulls_, [](const auto& pull) { return pull.first.expired(); });
    pulls_.emplace_back(call, call->stop_source());
    return call;
  } catch (...) {
    Group(options).abstain(current_error().code());
    throw;
  }
}

gpu::Events Subscriber::record_events(const CudaStreams& streams) const {
  const std::lock_guard lock(mutex_);
  return gpu::record_events(gpus_, streams);
}

void Subscriber::bind(std::vector<Part> parts) {
  if (options_.reshare) std::ranges::stable_sort(parts, {}, &Part::key);
  for (Part& part : parts) {
    if (!part.staged) continue;
    if (!options_.load)
      invalid("'{}' is staged, so the subscription needs a load function", part.key);
    part.tensor = {.shape = {0}};
  }
  ShareReader& reader = *live_.reader;
  if (!same_destinations(parts, reader.parts())) {
    const bool keeps_staged = staged_ && std::ranges::equal(parts, reader.parts(), same_form) &&
                              ties_of(parts) == ties_of(reader.parts());
    reader.set_parts(std::move(parts));
    if (!keeps_staged) replace_staged({});
    if (copy_.reader) copy_.reader->set_parts(reader.parts());
    if (relay_) relay_->forget_plans();
    replace_held({});
    if (records_ && !staged_) records_->lose();
  }
  // Memory that is asleep does not tell its GPU, so it is bound again once it has woken.
  reader.gpu_parts().check_mapped();
  bound_ = true;
  std::set<Device> gpus = gpus_of(reader.parts());
  const std::lock_guard lock(mutex_);
  gpus_ = std::move(gpus);
}

bool Subscriber::refresh_parts(const Deadline& deadline) {
  if (!provider_ || (bound_ && options_.parts_changed && !options_.parts_changed())) return false;
  bound_ = false;
  bind(provider_());
  deadline.check("waiting for the parts");
  return true;
}

void Subscriber::choose_parts(const TrainingRun& run) {
  published_keys_.follow(run, !live_.reader->parts().empty(), [this](const KeyTypes& keys) {
    bound_ = false;
    options_.on_keys(keys);
    bind(provider_());
  });
}

Report Subscriber::pull(const PullOptions& options, std::optional<StageMemory> stage_in,
                        const Deadline& deadline, const gpu::Events& launched) {
  try {
    ReadMeter& meter = client_->pull_meter;
    Report report = meter.traffic.calls.measure(
        [&] { return pull_unnamed(options, stage_in, deadline, launched); });
    meter.add(report);
    return report;
  } catch (const Error& error) {
    throw in_context(fmt::format("cannot {} '{}'", stage_in ? "stage" : "pull", name_),
                     Error(error.code(), error.what(), error.partial() && !stage_in));
  }
}

ShareReader::Wanted Subscriber::wanted_by(const PullOptions& options,
                                          std::optional<StageMemory> stage_in,
                                          const Deadline& deadline, const gpu::Events& launched) {
  if (options.version && (options.min_version || options.newer)) {
    invalid("give version or {}, not both", options.newer ? "newer" : "min_version");
  }
  // The provider may launch work of its own on the new parts.
  const bool has_asked = refresh_parts(deadline);
  if (stage_in) {
    prepare_copy(*stage_in);
  } else {
    gpu::await_streams(gpus_, options.read.streams, deadline, has_asked ? gpu::Events{} : launched);
  }
  const auto newest = stage_in && staged_ ? staged_->run_version : held_;
  ShareReader::Wanted wanted{
      .min_version = options.version.value_or(options.min_version.value_or(0)),
      .exact = options.version.has_value(),
      .is_poll = is_poll(options),
      .planned_by = deadline,
      .newer_than = options.newer ? newest : std::nullopt};
  if (!relay_) return wanted;
  wanted.relays = &relay_->relays();
  wanted.relays->reset(options.read.verify);
  wanted.own_member = relay_->member();
  // The relay can vouch only for what it serves, and only until the caller's code has run.
  if (!stage_in && !options.whole && live_.reader->staged() == nullptr && !options_.on_agreed) {
    wanted.held = relay_->held(*live_.reader, options.read.verify);
  }
  return wanted;
}

Report Subscriber::pull_unnamed(const PullOptions& options, std::optional<StageMemory> stage_in,
                                const Deadline& deadline, const gpu::Events& launched) {
  const auto start = Clock::now();
  const Group group(options);
  // A poll takes as long as its transfer needs, but waits for no process that does not answer.
  const Deadline agreed_by = is_poll(options) ? deadline.within(client_->failover_after) : deadline;
  std::optional<TimedMutex::Lock> alone;
  ShareReader::Wanted wanted;
  const std::exception_ptr unready = attempt([&] {
    alone.emplace(call_mutex_, agreed_by);
    // Under the lock, so that a pull which `release` has cancelled binds nothing afterwards.
    deadline.check("before the pull could start");
    wanted = wanted_by(options, stage_in, deadline, launched);
  });
  wanted.group = group;
  if (options_.on_keys) {
    wanted.choose_parts = [&](const TrainingRun& run) {
      choose_parts(run);
      if (!held_) wanted.held.reset();  // Other parts hold nothing yet.
    };
  }
  const auto ready = Clock::now();
  // This also keeps a rank from holding leases while another has not even called.
  group.exchange(Group::Step::Start, {}, unready, agreed_by);
  Clock::duration waited = group.is_alone() ? Clock::duration{} : Clock::now() - ready;

  ShareReader& reader = stage_in ? *copy_.reader : *live_.reader;
  LeaseSet leases(*client_);
  try {
    reader.acquire(leases, wanted, nullptr, agreed_by);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::Timeout || !reader.name_is_unknown()) throw;
    throw Error(error.code(), error.what() + describe_other_names());
  }
  waited += reader.waited();
  const RunVersion run_version = reader.run_version();

  const bool had_staged = staged_.has_value();
  Report report = datapath::empty_report();
  const std::exception_ptr failure = attempt([&] {
    const Leased leased{leases, options, start + waited, deadline};
    if (stage_in) {
      report = fill_copy(leased);
      return;
    }
    if (options_.on_agreed) options_.on_agreed(reader.unread_keys());
    report = wanted.held == run_version ? check_served(leased) : fill_live(leased);
  });
  leases.release();
  if (const auto ended =
          attempt([&] { group.exchange(Group::Step::End, {}, failure, deadline); })) {
    if (had_staged || !held_) announce();
    std::rethrow_exception(ended);
  }

  report.version = run_version.version;
  report.run = format_id(run_version.run);
  report.run_revision = run_version.completed_at;
  report.wait_seconds = waited;
  report.missing_keys = reader.missing_keys();
  report.unread_keys = reader.unread_keys();
  replace_staged(stage_in ? std::optional(StagedVersion{run_version, reader.shared_staged(),
                                                        reader.unread_keys()})
                          : std::nullopt);
  {
    const std::lock_guard lock(mutex_);
    if (!stage_in) held_ = run_version;
    last_report_ = report;
  }
  announce();
  return report;
}

void Subscriber::announce() {
  if (const auto newest = staged_ ? staged_->run_version : held_) {
    records_->hold(*newest);
  } else {
    records_->lose();
  }
}

std::string Subscriber::describe_other_names() const {
  std::set<std::string> others;
  attempt([&] {
    const registry::Result memberships = client_->directory->transact(
        {.reads = {{record_keys::starting(record_keys::Table::Memberships, "")}}},
        Deadline(kNameLookupLimit));
    for (const auto& record : memberships.ranges.front().records)
      others.insert(record_keys::name_in(record.key));
  });
  others.erase(name_);
  return describe_nearest(name_, {others.begin(), others.end()});
}

std::optional<RunVersion> Subscriber::replace_held(std::optional<RunVersion> run_version) {
  const std::lock_guard lock(mutex_);
  return std::exchange(held_, run_version);
}

std::optional<std::uint64_t> Subscriber::version() const {
  const std::lock_guard lock(mutex_);
  return held_ ? std::optional(held_->version) : std::nullopt;
}

std::optional<std::uint64_t> Subscriber::available(Seconds timeout) {
  const Call call(client_->calls, calls_, timeout);
  const ShareViewPtr view = client_->catalog.find_share(name_, call.deadline());
  return view->run().complete() ? view->run().offered : std::nullopt;
}

bool Subscriber::serves(std::span<const std::span<const std::byte>> memory) {
  bool served = false;
  // One that is closed serves nothing.
  attempt([&] {
    const Call call(client_->calls, calls_, kDefaultTimeout);
    served = relay_ && relay_->serves(memory);
  });
  return served;
}

std::string Subscriber::explain() const {
  const std::lock_guard lock(mutex_);
  if (!last_report_) return fmt::format("'{}' has not been pulled yet\n", name_);
  return fmt::format("'{}' version {}\n{}", name_, last_report_->version,
                     shardwire::explain(*last_report_));
}

void Subscriber::retract() {
  const Call call(client_->calls, calls_, options_.patience + kDefaultTimeout);
  const TimedMutex::Lock alone(call_mutex_, call.deadline());
  if (relay_) relay_->retract(call.deadline());
}

void Subscriber::release() {
  const Call call(client_->calls, calls_, options_.patience + kDefaultTimeout);
  std::unique_lock lock(mutex_);
  const auto pulls = std::exchange(pulls_, {});
  lock.unlock();
  for (const auto& [pull, stop] : pulls) stop.request_stop();
  const TimedMutex::Lock alone(call_mutex_, call.deadline());
  if (relay_) relay_->release(call.deadline());
  replace_staged({});
  replace_held({});
  records_->lose();
  copy_ = {};
  // The base stays. It holds no memory, and a sleep that keeps the values ends with a delta.
  live_.reader->set_parts(provider_ ? std::vector<Part>{} : live_.reader->parts());
  published_keys_ = {};
  bound_ = false;
  client_->data_path.release_idle_memory();
}

void Subscriber::close() {
  calls_.close([this] {
    records_.reset();
    relay_.reset();
    replace_staged({});
    live_ = {};
    copy_ = {};
    view_kept_.reset();
    provider_ = nullptr;
    options_.parts_changed = nullptr;
    options_.before_write = nullptr;
    options_.load = nullptr;
    options_.on_keys = nullptr;
    options_.on_agreed = nullptr;
  });
}

}  // namespace shardwire::engine
