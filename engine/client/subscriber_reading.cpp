// Subscriber: the read of a version that is agreed and leased, whole or as a delta.
#include <algorithm>

#include "core/random.hpp"
#include "datapath/reports.hpp"
#include "engine/client/group_pipeline.hpp"
#include "engine/client/subscriber.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {
namespace {

/// A delta is a method of its own, and passes through the host.
bool takes_deltas(const ReadContext& context, const PullOptions& options) {
  return !options.whole && context.method == Method::Auto &&
         !context.data_path.transports()->require_gpu_direct;
}

LeasedPlan plan_from(std::optional<std::uint64_t> base, const ShareReader& reader,
                     LeaseSet& leases) {
  const RunVersion& wanted = reader.run_version();
  LeasedPlan plan = reader.leased_plan(leases, wanted.version);
  plan.base = base;
  plan.version_tag =
      mix_bits(mix_bits(wanted.completed_at) + static_cast<std::uint64_t>(wanted.run)) +
      wanted.version;
  return plan;
}

Report without_traffic(const Report& report) {
  Report unmoved = datapath::empty_report();
  unmoved.plan_seconds = report.plan_seconds;
  unmoved.transfer_seconds = report.transfer_seconds;
  return unmoved;
}

Report read_groups(Reading reading, ShareReader& reader,
                   const std::function<void(std::size_t)>& proven) {
  const StagedParts* staged = reader.staged();
  if (staged == nullptr || staged->ends().size() == 1) {
    Report report = reading.run();
    proven(reader.parts_read().size());
    return report;
  }
  reading.check_sources();
  return reading.run(
      {staged->ends(), &reader.group_plans(), [&](std::size_t end, const auto&) { proven(end); }});
}

}  // namespace

std::optional<std::uint64_t> Subscriber::base_of(const Receiver& receiver, const RunVersion& wanted,
                                                 const PullOptions& options) const {
  if (!takes_deltas(*client_, options)) return {};
  const ShareReader& reader = *receiver.reader;
  // Most of it passes through a buffer that does not keep it.
  if (const StagedParts* staged = reader.staged();
      staged != nullptr && staged->ends().size() > 1 && staged->is_mostly_buffered()) {
    return {};
  }
  return receiver.base.for_read_of(wanted,
                                   &receiver == &live_ ? reader.parts() : reader.parts_read());
}

Report Subscriber::fill_live(const Leased& leased) {
  ShareReader& reader = *live_.reader;
  const ReadOptions& options = leased.options.read;
  if (options_.before_write) options_.before_write();
  // The caller's code has run since the wait at the start, and may have launched more.
  if (options_.on_keys || options_.on_agreed) {
    gpu::await_streams(gpus_, options.streams, leased.deadline);
  }
  const auto base = base_of(live_, reader.run_version(), leased.options);
  // A commit would now go back to an older version, in memory that the relay may be serving.
  replace_staged({});
  const auto previous = replace_held({});
  Report report;
  try {
    const StagedParts* staged = reader.staged();
    if (staged == nullptr || !staged->has_any()) {
      report = read(reader, leased, base, [](std::size_t) {}, options);
    } else {
      report = read_in_groups(
          staged->ends(),
          [&](const auto& proven, const ReadOptions& passed, const Deadline& until) {
            return read(reader, {leased.leases, leased.options, leased.planning_since, until}, base,
                        proven, passed);
          },
          [&](std::size_t group) {
            staged->unload(group, *client_->data_path.network().reactor, options_.load);
          },
          options, leased.deadline);
      report.staged_bytes = std::min<std::uint64_t>(staged->staged_bytes(), report.useful_bytes);
      report.staging_bytes += staged->buffer_bytes();
    }
  } catch (const Error& error) {
    if (!error.partial()) replace_held(previous);
    throw;
  }
  live_.base.note(reader.run_version(), reader.parts());
  return report;
}

/// Others may be reading what the relay holds, so it goes on serving unless that has changed.
Report Subscriber::check_served(const Leased& leased) {
  const ShareReader& reader = *live_.reader;
  const RunVersion& wanted = reader.run_version();
  if (!takes_deltas(*client_, leased.options) || !reader.has_leased_trainers(leased.leases)) {
    return datapath::empty_report();
  }
  if (options_.before_write) options_.before_write();
  const LeasedPlan plan = plan_from(wanted.version, reader, leased.leases);
  Report report;
  try {
    report =
        Reading(*client_, {&plan, 1}, leased.options.read, leased.planning_since, leased.deadline)
            .repair();
  } catch (const Error& error) {
    if (error.partial()) {
      replace_held({});
      relay_->withdraw({});
    }
    throw;
  }
  if (report.wire_bytes == 0) return without_traffic(report);
  // This counts the write, and ends what others have read of the changed weights.
  relay_->withdraw({});
  fill_live(leased);
  return report;
}

Report Subscriber::read(ShareReader& reader, const Leased& leased,
                        std::optional<std::uint64_t> base,
                        const std::function<void(std::size_t)>& proven,
                        const ReadOptions& options) {
  const LeasedPlan plan = plan_from(base, reader, leased.leases);
  const Report report =
      relay_ ? relay_->pull(reader, plan, proven, options, leased.planning_since, leased.deadline)
             : read_groups(
                   Reading(*client_, {&plan, 1}, options, leased.planning_since, leased.deadline),
                   reader, proven);
  return report.wire_bytes == 0 && base == plan.version ? without_traffic(report) : report;
}

}  // namespace shardwire::engine
