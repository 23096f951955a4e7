#include "engine/read/share_reader.hpp"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>
#include <utility>

#include "engine/memory/casts.hpp"
#include "engine/quantize/agreement.hpp"
#include "engine/records/key_names.hpp"
#include "engine/records/record_keys.hpp"

namespace shardwire::engine {
namespace {

/// However many destinations are one view, the list of each stays short.
constexpr std::size_t kMostFallbacks = 8;
constexpr std::size_t kKeysBetweenChecks = 64;

/// Each rank knows only its own keys, so a pattern that no rank's keys match shows only here.
void check_patterns(const TrainingRun& run, std::vector<std::string> Manifest::* unmatched,
                    decltype(refuse_unmatched)& refuse) {
  std::set<std::string> patterns;
  for (const Member& member : run.members) {
    const std::vector<std::string>& own = (*member.manifest).*unmatched;
    patterns.insert(own.begin(), own.end());
  }
  if (patterns.empty()) return;
  const std::vector<std::string> keys = run.keys();
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const std::string& key) { return override_matches(pattern, key); };
    if (std::ranges::none_of(keys, matches)) refuse(pattern, keys);
  }
}

void check_overrides(const TrainingRun& run) {
  check_patterns(run, &Manifest::unmatched_overrides, refuse_unmatched);
  check_patterns(run, &Manifest::unmatched_quantized, refuse_unmatched_quantized);
}

std::vector<Request> requests_for(const std::string& name, const std::vector<Part>& parts) {
  std::vector<Request> requests;
  requests.reserve(parts.size());
  for (const Part& part : parts) {
    record_keys::check(part.key, "key");
    requests.push_back({name + '/' + part.key, part.slice, part.tensor, part.global_shape});
  }
  return requests;
}

}  // namespace

ShareReader::ShareReader(ReadContext& context, std::string name, std::vector<Request> requests)
    : context_(context), name_(std::move(name)), requests_(std::move(requests)) {
  for (const Request& request : requests_) keys_.push_back({request.key.substr(name_.size() + 1)});
}

ShareReader::ShareReader(ReadContext& context, std::string name, bool strict,
                         StagedParts::Rules rules)
    : context_(context),
      name_(std::move(name)),
      rules_(rules),
      strict_(strict),
      is_subscription_(true) {}

void ShareReader::set_parts(std::vector<Part> parts) {
  std::vector<Request> requests = requests_for(name_, parts);
  const std::vector<std::size_t> aliases = check_destinations(requests);
  gpu_parts_.bind(parts);
  requests_ = std::move(requests);
  plan_.reset();
  group_plans_.clear();
  destinations_.reset();
  staged_.reset();
  run_ = {};
  source_keys_.clear();
  keys_.clear();
  for (const Part& part : parts) {
    keys_.push_back({.key = part.key, .whole_layer = part.whole_layer});
    if (!part.fallback_key.empty()) keys_.back().fallbacks.push_back(part.fallback_key);
  }
  // A checkpoint has tied weights under only one of their keys.
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (aliases[i] == i || parts[i].slice != parts[aliases[i]].slice) continue;
    keys_[aliases[i]].fallbacks.push_back(parts[i].key);
  }
  for (std::size_t i = 0; i < parts.size(); ++i) {
    if (aliases[i] == i || parts[i].slice != parts[aliases[i]].slice) continue;
    const WantedKey& first = keys_[aliases[i]];
    keys_[i].fallbacks.push_back(first.key);
    std::ranges::copy(first.fallbacks | std::views::take(kMostFallbacks),
                      std::back_inserter(keys_[i].fallbacks));
  }
  parts_ = std::move(parts);
}

LeasedPlan ShareReader::leased_plan(LeaseSet& leases, std::uint64_t version) const {
  return {plan_.get(), &leases, version,
          [this](std::size_t target, const SourceIds&) { return std::vector{located_[target]}; },
          replicas_.get()};
}

bool ShareReader::has_leased_trainers(const LeaseSet& leases) const {
  return plan_ && !run_.is_of_workers && run_.id == run_version_.run &&
         std::ranges::all_of(plan_->sources(), [&](const PlanSource& source) {
           const auto lease = leases.all().find(source.id());
           return lease != leases.all().end() && lease->second.covers(source, run_version_.version);
         });
}

std::vector<std::string> ShareReader::source_keys_in(const TrainingRun& run) const {
  std::vector<std::string> source_keys = match_keys(run, keys_, !run.lost_ranks);
  // A key may have gone with a rank, so here a fallback holds only if it did before.
  for (std::size_t i = 0; run.lost_ranks && run.id == run_.id && i < source_keys_.size(); ++i) {
    if (source_keys[i].empty() && run.has(source_keys_[i])) source_keys[i] = source_keys_[i];
  }
  return source_keys;
}

void ShareReader::check_keys(const TrainingRun& run, const std::vector<std::string>& source_keys,
                             const std::vector<std::string>& missing) {
  if (!missing.empty() && (strict_ || missing.size() == requests_.size())) {
    throw Error(ErrorCode::KeyNotFound, describe_missing(run, source_keys, missing));
  }
  if (!run.lost_ranks) check_overrides(run);
  if (!is_subscription_ || (run.is_of_workers && run.id == run_.id)) return;
  unread_keys_ = engine::unread_keys(run, source_keys);
  if (strict_) check_layers_are_whole(keys_, source_keys, unread_keys_);
}

std::vector<Located> ShareReader::locate_keys(const TrainingRun& run,
                                              const std::vector<std::string>& source_keys,
                                              const Deadline& deadline) const {
  std::vector<Located> located;
  located.reserve(requests_.size());
  std::unordered_map<std::string_view, std::size_t> first_with_key;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    if (i % kKeysBetweenChecks == 0) deadline.check("planning");
    const std::string& key = source_keys[i].empty() ? keys_[i].key : source_keys[i];
    const std::size_t first = first_with_key.try_emplace(key, i).first->second;
    located.push_back(first < i ? located[first] : run.locate(key, RunLayout::EmptyShards::Any));
  }
  return located;
}

std::vector<Located> ShareReader::prepare_destinations(std::vector<Located> located) {
  if (StagedParts::is_needed(parts_, rules_)) {
    StagedParts::Types types;
    for (const Located& each : located) {
      types.push_back(each.sharding ? std::optional(each.first().type) : std::nullopt);
    }
    if (!staged_ || staged_->types() != types) {
      destinations_.reset();
      staged_.reset();
      staged_ = std::make_shared<StagedParts>(parts_, std::move(types), rules_);
    }
    const std::vector<Located> of_given = std::exchange(located, {});
    for (const std::size_t origin : staged_->origins()) located.push_back(of_given[origin]);
  }
  if (destinations_ && !destinations_->is_stale() && destinations_->fit(located)) return located;
  destinations_.reset();
  const auto watch = is_subscription_ ? std::make_shared<datapath::RemapWatch>() : nullptr;
  destinations_ =
      staged_ ? std::make_shared<Destinations>(context_.data_path,
                                               requests_for(name_, staged_->parts()), located,
                                               watch, staged_.get())
              : std::make_shared<Destinations>(context_.data_path, requests_, located, watch);
  return located;
}

std::optional<std::string> ShareReader::plan_for(const TrainingRun& run, const Wanted& wanted,
                                                 const Deadline& deadline) {
  if (wanted.choose_parts) {
    wanted.choose_parts(run);
    if (run.lost_ranks && parts_.empty()) return run.missing;
  }
  gpu_parts_.check_mapped();
  if (plan_ && run_.layout->is_of(run.members) && !plan_->is_stale()) {
    const auto layout = run_.layout;
    run_ = run;
    run_.layout = layout;
    return {};
  }
  std::vector<std::string> source_keys = source_keys_in(run);
  std::vector<Located> located = locate_keys(run, source_keys, deadline);
  std::vector<std::string> missing;
  for (std::size_t i = 0; i < requests_.size(); ++i) {
    const Located& found = located[i];
    if (!found.sharding) {
      missing.push_back(keys_[i].key);
    } else if (found.problem &&
               (!run.lost_ranks || found.problem->code() != ErrorCode::Incomplete)) {
      found.require();
    }
  }
  // A key may have gone with a rank, unless it was missing before too.
  if (run.lost_ranks && !missing.empty() && (run.id != run_.id || missing != missing_keys_)) {
    return fmt::format("{}, and {}", run.missing, describe_missing(run, source_keys, missing));
  }
  check_keys(run, source_keys, missing);

  plan_.reset();
  group_plans_.clear();
  located = prepare_destinations(std::move(located));
  try {
    plan_ = std::make_unique<ReadPlan>(context_, destinations_, located, deadline);
  } catch (const Error& error) {
    if (!run.lost_ranks || error.code() != ErrorCode::Incomplete) throw;
    return fmt::format("{} ({})", run.missing, error.what());
  }
  // Workers hold what they were given by trainers that had been compared.
  replicas_ = run.is_of_workers ? nullptr : std::make_unique<Replicas>(located);
  run_ = run;
  source_keys_ = std::move(source_keys);
  located_ = std::move(located);
  missing_keys_ = std::move(missing);
  ++context_.plans_built;
  return {};
}

}  // namespace shardwire::engine
