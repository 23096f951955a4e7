#include "shardwire/client.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/text.hpp"
#include "engine/client/deletion.hpp"
#include "engine/client/fetch.hpp"
#include "engine/client/subscriber.hpp"
#include "engine/survey/listing.hpp"
#include "engine/survey/survey.hpp"

namespace shardwire {
namespace {

std::vector<Request> requests_for(const std::vector<Part>& parts) {
  std::vector<Request> requests;
  requests.reserve(parts.size());
  for (const Part& part : parts) {
    if (part.staged) invalid("cannot read '{}': only a subscription takes a staged part", part.key);
    requests.push_back({part.key, part.slice, part.tensor, part.global_shape});
  }
  return requests;
}

/// Starts a fetch whose handle gives the part of the result that `pick` takes.
template <class Pick>
auto start_fetch(const std::shared_ptr<engine::ClientCore>& core, std::vector<Request> requests,
                 ReadOptions options, Pick pick) {
  const auto call = std::make_shared<Call>(core->calls, options.timeout);
  const gpu::Events launched = options.streams.empty()
                                   ? gpu::Events{}
                                   : gpu::record_events(engine::gpus_of(requests), options.streams);
  call->suspend();
  return engine::ClientCore::start(
      core->fetches, core, call,
      [client = core.get(), requests = std::move(requests), options = std::move(options), pick,
       call, launched](const Deadline& deadline) {
        call->resume();
        return pick(engine::fetch(*client, requests, options, deadline, launched));
      });
}

MetricList read_out_client(const engine::ClientCore& client) {
  MetricList list;
  client.data_path.read_out(list);
  client.directory->read_out(list);
  list.counter("failovers", "Sources that a replica took over from mid-read.", client.failovers);
  list.counter("plans_built", "Read plans that were built.", client.plans_built);
  client.get_meter.read_out("get", list);
  client.pull_meter.read_out("pull", list);
  list.histogram("lease_wait_seconds", "How long a read waited for volumes to grant its leases.",
                 client.lease_wait);
  return list;
}

Handle<Report> start_pull(const std::shared_ptr<engine::Subscriber>& subscriber,
                          PullOptions options, std::optional<StageMemory> stage_in) {
  const auto call = subscriber->begin_call(options);
  const gpu::Events launched = subscriber->record_events(options.read.streams);
  return engine::ClientCore::start(subscriber->client().pulls, subscriber, call,
                                   [subscriber = subscriber.get(), options = std::move(options),
                                    stage_in, launched](const Deadline& deadline) {
                                     return subscriber->pull(options, stage_in, deadline, launched);
                                   });
}

}  // namespace

Client::Client(const std::string& registry, const ClientOptions& options)
    : core_(make_process_bound<engine::ClientCore>(registry, options)) {}

Fetched Client::fetch(const std::vector<Request>& requests, const ReadOptions& options) {
  const auto core = core_;  // A callback may destroy this Client.
  const Call call(core->calls, options.timeout);
  return engine::fetch(*core, requests, options, call.deadline());
}

Handle<Fetched> Client::fetch_async(std::vector<Request> requests, ReadOptions options) {
  return start_fetch(core_, std::move(requests), std::move(options),
                     [](Fetched fetched) { return fetched; });
}

TensorView Client::get(const std::string& key, const AnySlice& slice, const ReadOptions& options) {
  return fetch({{key, slice}}, options).values.front().tensor;
}

Handle<TensorView> Client::get_async(std::string key, AnySlice slice, ReadOptions options) {
  return start_fetch(core_, {{std::move(key), std::move(slice)}}, std::move(options),
                     [](const Fetched& fetched) { return fetched.values.front().tensor; });
}

Report Client::get(const Part& part, const ReadOptions& options) {
  return get_batch({part}, options);
}

Handle<Report> Client::get_async(const Part& part, ReadOptions options) {
  return get_batch_async({part}, std::move(options));
}

Report Client::get_batch(const std::vector<Part>& parts, const ReadOptions& options) {
  return fetch(requests_for(parts), options).report;
}

Handle<Report> Client::get_batch_async(const std::vector<Part>& parts, ReadOptions options) {
  return start_fetch(core_, requests_for(parts), std::move(options),
                     [](const Fetched& fetched) { return fetched.report; });
}

std::vector<std::byte> Client::get_bytes(const std::string& key, const ReadOptions& options) {
  const Value value = fetch({{key}}, options).values.front();
  if (value.kind != ValueKind::Bytes) invalid("'{}' is a tensor, not bytes; use get", key);
  const auto* first = static_cast<const std::byte*>(value.tensor.data);
  return {first, first + value.tensor.num_bytes()};
}

KeyInfo Client::info(const std::string& key, Seconds timeout) {
  const Call call(core_->calls, timeout);
  const engine::Located located = core_->catalog.find({&key, 1}, call.deadline())
                                      .locate(key, engine::RunLayout::EmptyShards::All);
  located.require();
  return describe(key, located);
}

KeyInfo Client::wait(const std::string& key, Seconds timeout, std::uint64_t min_version) {
  const Call call(core_->calls, timeout);
  // With no time to wait, there is still time to look once.
  const Deadline first_look(std::max(timeout, Seconds{1}), call.stop_source().get_token());
  for (const Deadline* look = &first_look;; look = &call.deadline()) {
    const engine::Lookup lookup = core_->catalog.find({&key, 1}, *look);
    const engine::Located located = lookup.locate(key, engine::RunLayout::EmptyShards::All);
    if (!located.problem && located.version >= min_version) return describe(key, located);
    core_->directory->await_change(lookup.reads, lookup.seen, call.deadline());
    call.deadline().check(located.problem
                              ? fmt::format("waiting for a key: {}", located.problem->what())
                              : fmt::format("waiting for version {} of '{}', which is at {}",
                                            min_version, key, located.version));
  }
}

bool Client::exists(const std::string& key, Seconds timeout) {
  const Call call(core_->calls, timeout);
  return !core_->catalog.find({&key, 1}, call.deadline()).locate(key).problem;
}

std::vector<std::string> Client::keys(const std::string& prefix, Seconds timeout) {
  const Call call(core_->calls, timeout);
  return engine::Listing(*core_->directory, prefix, {}, call.deadline()).readable_keys();
}

std::size_t Client::num_keys(Seconds timeout) {
  return keys("", timeout).size();
}

std::vector<KeyInfo> Client::list(const std::string& prefix, Seconds timeout) {
  const Call call(core_->calls, timeout);
  return engine::Listing(*core_->directory, prefix, {}, call.deadline()).keys();
}

Survey Client::survey(const std::string& prefix, const SurveyOptions& options) {
  const Call call(core_->calls, options.timeout);
  return engine::survey(*core_->directory, prefix, options.keys, call.deadline());
}

bool Client::delete_key(const std::string& key, Seconds timeout) {
  const Call call(core_->calls, timeout);
  return engine::delete_key(*core_, key, call.deadline());
}

Subscription Client::subscribe(const std::string& name, std::vector<Part> parts,
                               const SubscribeOptions& options) {
  const auto core = core_;
  return Subscription(core->subscriptions.add(
      make_process_bound<engine::Subscriber>(core, name, std::move(parts), nullptr, options)));
}

Subscription Client::subscribe(const std::string& name, PartsProvider parts,
                               const SubscribeOptions& options) {
  if (!parts) invalid("subscribe needs parts");
  const auto core = core_;
  std::vector<Part> first = parts();
  return Subscription(core->subscriptions.add(make_process_bound<engine::Subscriber>(
      core, name, std::move(first), std::move(parts), options)));
}

Counters Client::counters() const {
  return read_out_client(*core_).counters();
}

Metrics Client::metrics(const Labels& labels) const {
  const VolumeId id = core_->data_path.address().id;
  Metrics metrics = read_out_client(*core_).labelled("client", format_id(id), labels);
  if (const auto relay = core_->started_relay_volume()) {
    std::ranges::move(relay->read_out().labelled("reshare", format_id(id), labels),
                      std::back_inserter(metrics));
  }
  return metrics;
}

void Client::close() {
  close_for_user(core_, core_->calls);
}

Subscription::Subscription(std::shared_ptr<engine::Subscriber> subscriber)
    : subscriber_(std::move(subscriber)) {}

Report Subscription::pull(const PullOptions& options) {
  const auto subscriber = subscriber_;  // A callback may destroy this Subscription.
  return subscriber->pull(options, {}, subscriber->begin_call(options)->deadline());
}

Handle<Report> Subscription::pull_async(PullOptions options) {
  return start_pull(subscriber_, std::move(options), {});
}

Report Subscription::stage(const PullOptions& options, StageMemory memory) {
  const auto subscriber = subscriber_;
  return subscriber->pull(options, memory, subscriber->begin_call(options)->deadline());
}

Handle<Report> Subscription::stage_async(PullOptions options, StageMemory memory) {
  return start_pull(subscriber_, std::move(options), memory);
}

std::uint64_t Subscription::commit(const CudaStreams& streams) {
  const auto subscriber = subscriber_;
  return subscriber->commit(streams);
}

std::optional<std::uint64_t> Subscription::staged_version() const {
  return subscriber_->staged_version();
}

std::optional<std::uint64_t> Subscription::version() const {
  return subscriber_->version();
}

std::optional<std::uint64_t> Subscription::available(Seconds timeout) const {
  return subscriber_->available(timeout);
}

bool Subscription::serves(std::span<const std::span<const std::byte>> memory) const {
  return subscriber_->serves(memory);
}

void Subscription::retract() {
  subscriber_->retract();
}

void Subscription::release() {
  const auto subscriber = subscriber_;
  subscriber->release();
}

std::string Subscription::explain() const {
  return subscriber_->explain();
}

void Subscription::close() {
  close_for_user(subscriber_, subscriber_->calls());
}

}  // namespace shardwire
