#include "engine/read/reading.hpp"

#include <algorithm>
#include <utility>

#include "datapath/reports.hpp"
#include "engine/read/read_attempt.hpp"

namespace shardwire::engine {
namespace {

constexpr int kMaxRounds = 32;
constexpr Seconds kFirstBackoff{0.002};
constexpr Seconds kLongestBackoff{0.1};

}  // namespace

Reading::Reading(ClientCore& client, std::span<const Errand> errands, const ReadOptions& options,
                 Clock::time_point planning_since, const Deadline& deadline)
    : client_(client),
      errands_(errands),
      options_(options),
      deadline_(deadline),
      planning_since_(planning_since) {
  for (const Errand& errand : errands) total_bytes_ += errand.plan->destinations()->total_bytes();
}

void Reading::check_sources() {
  for (const Errand& errand : errands_) {
    if (errand.replicas != nullptr) {
      errand.replicas->compare(client_, errand.version, options_.verify, deadline_);
    }
    if (errand.plan->ties().empty()) continue;
    finish({{&errand, errand.plan->tie_sums()}});
    Sums sums = std::exchange(sums_, {});
    const auto& targets = errand.plan->destinations()->targets();
    for (const auto& [first, second] : errand.plan->ties()) {
      if (sums[first] == sums[second]) continue;
      invalid("'{}' and '{}' have one destination, but differ at the source", targets[first].key,
              targets[second].key);
    }
  }
}

Report Reading::run() {
  check_sources();
  std::vector<Job> jobs;
  jobs.reserve(errands_.size());
  for (const Errand& errand : errands_) {
    errand.plan->destinations()->begin_write();
    jobs.push_back({&errand, errand.plan});
  }
  finish(std::move(jobs));
  return report();
}

Report Reading::run(const Waves& waves) {
  const Errand& errand = errands_.front();
  pulse_ = waves.pulse;
  errand.plan->destinations()->begin_write();
  std::size_t first = 0;
  try {
    for (const std::size_t end : waves.ends) {
      const auto needs =
          needs_between(*errand.plan->destinations(), std::exchange(first, end), end);
      finish({plan(errand, ReadPlan::Purpose::Fill, needs)});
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

void Reading::finish(std::vector<Job> jobs) {
  Seconds backoff = kFirstBackoff;
  try {
    for (int rounds = 1; !jobs.empty(); ++rounds) {
      const std::vector<Job> current = std::move(jobs);
      Round round(*this, current);
      jobs = round.run();
      if (jobs.empty()) break;
      if (!first_failure_) first_failure_ = round.failure();
      if (rounds == kMaxRounds) throw in_context("replica after replica failed", round.failure());
      deadline_.sleep(std::exchange(backoff, std::min(2 * backoff, kLongestBackoff)));
    }
  } catch (const Error& error) {
    const std::string cause =
        first_failure_ && std::string_view(error.what()) != first_failure_->what()
            ? fmt::format(" (after: {})", first_failure_->what())
            : "";
    throw Error(error.code(), error.what() + cause, touched_ || error.partial());
  }
}

Reading::Job Reading::plan(const Errand& errand, ReadPlan::Purpose purpose,
                           std::span<const Need> needs, const Suppliers& also) {
  Suppliers avoid = also;
  avoid.insert(failed_.begin(), failed_.end());
  avoid.insert(silent_.begin(), silent_.end());
  const auto holders_of = [&](std::size_t target) {
    std::vector<Holder> holders = errand.holders(target, avoid);
    std::erase_if(holders, [&](const Holder& holder) {
      return failed_.contains(holder.supplier()) || also.contains(holder.supplier());
    });
    for (Holder& holder : holders) {
      if (holder.standing == Standing::Listed && errand.leases->holds(holder.supplier())) {
        holder.standing = Standing::Leased;
      }
    }
    return holders;
  };
  auto made =
      std::make_shared<ReadPlan>(client_, errand.plan->destinations(), purpose, needs, holders_of);
  return {&errand, made.get(), made};
}

void Reading::add_traffic(const Report& round) {
  staging_bytes_ = std::max(staging_bytes_, round.staging_bytes);
  for (const SourceTraffic& more : round.sources) {
    const auto [entry, added] =
        traffic_.try_emplace({more.source, more.transport, more.method}, more);
    if (added) continue;
    const std::uint64_t staging = std::max(entry->second.staging_bytes, more.staging_bytes);
    datapath::accumulate(entry->second, more);
    entry->second.staging_bytes = staging;
  }
}

Report Reading::report() {
  Report total = datapath::empty_report();
  for (const auto& [way, traffic] : traffic_) datapath::add_source(total, traffic);
  total.staging_bytes = staging_bytes_;
  total.failovers = failovers_;
  const auto now = Clock::now();
  total.plan_seconds = filling_since_.value_or(now) - planning_since_;
  total.transfer_seconds = now - filling_since_.value_or(now);
  return total;
}

}  // namespace shardwire::engine
