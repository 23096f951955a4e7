#include "engine/read/reading.hpp"

#include <algorithm>
#include <utility>

#include "datapath/reports.hpp"
#include "engine/read/read_attempt.hpp"
#include "engine/read/retry.hpp"

namespace shardwire::engine {

Reading::Reading(ReadContext& context, std::span<const LeasedPlan> leased_plans,
                 const ReadOptions& options, Clock::time_point planning_since,
                 const Deadline& deadline)
    : context_(context),
      leased_plans_(leased_plans),
      options_(options),
      deadline_(deadline),
      planning_since_(planning_since) {
  for (const LeasedPlan& leased : leased_plans)
    total_bytes_ += leased.plan->destinations()->total_bytes();
}

void Reading::check_sources() {
  for (const LeasedPlan& leased : leased_plans_) {
    if (leased.replicas != nullptr) {
      leased.replicas->compare(context_, leased.version, options_.verify, deadline_);
    }
    if (leased.plan->ties().empty()) continue;
    finish({{&leased, leased.plan->tie_sums()}});
    Sums sums = std::exchange(sums_, {});
    const auto& targets = leased.plan->destinations()->targets();
    for (const auto& [first, second] : leased.plan->ties()) {
      if (sums[first] == sums[second]) continue;
      invalid("'{}' and '{}' have one destination, but differ at the source", targets[first].key,
              targets[second].key);
    }
  }
}

Report Reading::run() {
  check_sources();
  std::vector<PendingPlan> plans;
  plans.reserve(leased_plans_.size());
  for (const LeasedPlan& leased : leased_plans_) {
    leased.plan->destinations()->begin_write();
    plans.push_back({&leased, leased.plan});
  }
  finish(std::move(plans));
  return report();
}

Report Reading::repair() {
  const LeasedPlan& leased = leased_plans_.front();
  leased.plan->destinations()->check_in_place();
  finish({{&leased, leased.plan}});
  return report();
}

Report Reading::run(const Waves& waves) {
  const LeasedPlan& leased = leased_plans_.front();
  heartbeat_ = waves.heartbeat;
  leased.plan->destinations()->begin_write();
  waves.plans->resize(waves.ends.size());
  try {
    for (std::size_t wave = 0; wave < waves.ends.size(); ++wave) {
      const std::size_t end = waves.ends[wave];
      std::shared_ptr<ReadPlan>& kept = (*waves.plans)[wave];
      std::shared_ptr<ReadPlan> made = kept;
      const bool all_is_well = failed_.empty() && silent_.empty();
      if (!kept || !all_is_well || kept->is_stale()) {
        const std::size_t first = wave > 0 ? waves.ends[wave - 1] : 0;
        made = plan(leased, ReadPlan::Purpose::Fill,
                    needs_between(*leased.plan->destinations(), first, end))
                   .made;
        kept = all_is_well ? made : nullptr;
        ++context_.plans_built;
      }
      finish({{&leased, made.get(), made}});
      waves.proven(end, std::exchange(sums_, {}));
    }
  } catch (const Error& error) {
    // What was covered at the start can be missing only because a source has failed since.
    if (error.code() != ErrorCode::Incomplete || !first_failure_) {
      throw Error(error.code(), error.what(), touched_ || error.partial());
    }
    throw Error(first_failure_->code(), first_failure_->what(), touched_);
  }
  return report();
}

void Reading::finish(std::vector<PendingPlan> plans) {
  if (plans.empty()) return;
  try {
    // It ends, since each attempt that fails rules out one more source.
    retry_with_other_sources(deadline_, [&]() -> std::optional<Error> {
      const std::vector<PendingPlan> current = std::move(plans);
      ReadAttempt attempt(*this, current);
      plans = attempt.run();
      if (plans.empty()) return {};
      if (!first_failure_) first_failure_ = attempt.failure();
      return attempt.failure();
    });
  } catch (const Error& error) {
    const std::string cause =
        first_failure_ && std::string_view(error.what()) != first_failure_->what()
            ? fmt::format(" (after: {})", first_failure_->what())
            : "";
    throw Error(error.code(), error.what() + cause, touched_ || error.partial());
  }
}

Reading::PendingPlan Reading::plan(const LeasedPlan& leased, ReadPlan::Purpose purpose,
                                   std::span<const Need> needs, const SourceIds& also) {
  SourceIds avoid = also;
  avoid.insert(failed_.begin(), failed_.end());
  avoid.insert(silent_.begin(), silent_.end());
  const ReadPlan::Supply supply{
      [&](std::size_t target) { return leased.locate(target, avoid); },
      [&](SourceId source, SourcePriority priority) -> std::optional<SourcePriority> {
        if (failed_.contains(source) || also.contains(source)) return {};
        if (silent_.contains(source)) return SourcePriority::Dropped;
        const bool is_leased = priority == SourcePriority::Listed && leased.leases->holds(source);
        return is_leased ? SourcePriority::Leased : priority;
      }};
  auto made = std::make_shared<ReadPlan>(context_, leased.plan->destinations(), purpose, needs,
                                         supply, deadline_);
  return {&leased, made.get(), made};
}

void Reading::add_traffic(const Report& attempt) {
  staging_bytes_ = std::max(staging_bytes_, attempt.staging_bytes);
  for (const SourceTraffic& more : attempt.sources) {
    const auto [entry, added] =
        traffic_.try_emplace({more.source, more.transport, more.method}, more);
    if (added) continue;
    const std::uint64_t staging = std::max(entry->second.staging_bytes, more.staging_bytes);
    datapath::accumulate(entry->second, more);
    entry->second.staging_bytes = staging;
    entry->second.seconds += more.seconds;
  }
}

Report Reading::report() {
  Report total = datapath::empty_report();
  for (const auto& [way, traffic] : traffic_) datapath::add_source(total, traffic);
  datapath::name_slowest_source(total);
  total.staging_bytes = staging_bytes_;
  total.failovers = failovers_;
  const auto now = Clock::now();
  total.plan_seconds = filling_since_.value_or(now) - planning_since_;
  total.transfer_seconds = now - filling_since_.value_or(now);
  return total;
}

}  // namespace shardwire::engine
