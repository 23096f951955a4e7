#include "engine/records/share_view.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records/run_history.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kRanksListed = 8;

/// Works out how far a run's members have come together.
void summarise(TrainingRun& run) {
  struct Rank {
    std::uint64_t since = UINT64_MAX;
    std::uint64_t latest = 0;
    std::set<std::uint64_t> offered;
  };
  const std::int64_t world_size = run.members.front().state->world_size;
  std::map<std::int64_t, Rank> ranks;
  for (const Member& member : run.members) {
    Rank& rank = ranks[member.state->rank];
    rank.since = std::min(rank.since, member.state->since);
    rank.latest = std::max(rank.latest, member.state->latest);
    rank.offered.insert(member.state->offered.begin(), member.state->offered.end());
  }
  // Only the first few are named, and a run may have a million.
  const std::int64_t size = std::clamp<std::int64_t>(world_size, 0, kMaxWorldSize);
  const std::int64_t lacking = size - std::distance(ranks.lower_bound(0), ranks.lower_bound(size));
  std::vector<std::string> absent;
  for (std::int64_t rank = 0; rank < size && absent.size() < kRanksListed; ++rank) {
    if (!ranks.contains(rank)) absent.push_back(std::to_string(rank));
  }
  run.reached = UINT64_MAX;
  std::set<std::uint64_t> common = ranks.begin()->second.offered;
  for (const auto& entry : ranks) {
    const Rank& rank = entry.second;
    run.completed_at = std::max(run.completed_at, rank.since);
    run.reached = std::min(run.reached, rank.latest);
    std::erase_if(common, [&](std::uint64_t version) { return !rank.offered.contains(version); });
  }
  if (!common.empty()) run.offered = *common.rbegin();
  if (absent.empty()) return;
  run.completed_at = 0;
  run.missing = fmt::format("of its {} ranks, nothing is published by rank {}", world_size,
                            join(absent, ", "));
  if (const auto more = lacking - std::ssize(absent))
    run.missing += fmt::format(" and {} more", more);
}

std::uint64_t last_joined(const TrainingRun& run) {
  std::uint64_t since = 0;
  for (const Member& member : run.members) since = std::max(since, member.state->since);
  return since;
}

}  // namespace

Located TrainingRun::locate(const std::string& key, RunLayout::EmptyShards empty) const {
  Located located = check_located(name + '/' + key, layout->find(key, empty), version());
  if (lost_ranks && located.problem && located.problem->code() != ErrorCode::InvalidArgument) {
    located.problem = make_error(ErrorCode::Incomplete, "'{}/{}' cannot be read: {} ({})", name,
                                 key, missing, located.problem->what());
  }
  if (!complete()) {
    located.problem = make_error(
        ErrorCode::Incomplete, "'{}/{}' cannot be read yet: {}{}", name, key, missing,
        !located.sharding || !located.problem ? "" : fmt::format(" ({})", located.problem->what()));
  }
  if (complete() && located.problem && located.problem->code() == ErrorCode::Incomplete &&
      members.front().state->world_size == 1) {
    located.problem = make_error(
        ErrorCode::Incomplete,
        "{}; the run has one rank, so if there are more, give share() their rank and world_size",
        located.problem->what());
  }
  return located;
}

ShareView::ShareView(std::string name)
    : run_{.name = std::move(name), .missing = "no rank has published, and none shares this name"} {
}

registry::Range ShareView::changes(std::uint64_t epoch) const {
  return {.key = record_keys::share(run_.name),
          .revision = epoch == epoch_ && !lacks_lists_ ? revision_ : 0};
}

std::optional<ShareView> ShareView::updated(const registry::Result& result,
                                            const registry::RangeResult& range,
                                            const ReadManifests& read_manifests) const {
  const bool whole = range.records.size() == range.count;
  if (!whole && result.epoch != epoch_) return {};
  ShareView view = whole ? ShareView(run_.name) : *this;
  view.epoch_ = result.epoch;
  view.revision_ = result.revision;
  std::vector<const std::string*> manifest_keys;
  std::vector<ByteSpan> manifest_values;
  for (const registry::Record& record : range.records) {
    view.record_keys_.insert(record.key);
    const record_keys::ShareRecord kind = record_keys::kind_of(record.key);
    if (kind == record_keys::ShareRecord::Completed) {
      view.completed_ = net::decode<record::CompletedT>(record.value);
    } else if (kind == record_keys::ShareRecord::Manifest) {
      manifest_keys.push_back(&record.key);
      manifest_values.emplace_back(record.value);
    } else {
      const auto state = net::decode<record::MemberT>(record.value);
      view.states_[state.id] = std::make_shared<record::MemberT>(state);
    }
  }
  if (view.record_keys_.size() != range.count) return {};
  const std::vector<ManifestPtr> manifests = read_manifests(manifest_values);
  for (std::size_t i = 0; i < manifests.size(); ++i) {
    view.manifests_[*manifest_keys[i]] = manifests[i];
    if (manifests[i]) continue;
    view.manifests_.erase(*manifest_keys[i]);
    view.lacks_lists_ = true;
  }
  if (!range.records.empty()) view.choose_run(run_);
  return view;
}

std::optional<ShareView> ShareView::in_step(registry::Directory& directory,
                                            const Deadline& deadline) const {
  const std::string& name = run_.name;
  if (!run_.complete() || run_.members.size() != states_.size() ||
      std::ssize(states_) < record_keys::kFewestTalliedRanks) {
    return {};
  }
  const registry::Range all{.key = record_keys::share(name), .count_only = true};
  const registry::Range sample{record_keys::state(name, run_.id, states_.begin()->first), false};
  const registry::Result first = directory.transact({.reads = {all, sample}}, deadline);
  if (first.epoch != epoch_ || first.ranges[1].records.empty()) return {};
  if (first.ranges[0].count == record_keys_.size() && first.ranges[0].revision <= revision_) {
    return *this;
  }

  const auto offer = net::decode<record::MemberT>(first.ranges[1].records.front().value);
  const registry::Result result = directory.transact(
      {.reads = {all,
                 {.key = record_keys::manifests(name, run_.id), .count_only = true},
                 {.key = record_keys::tallies(name, offer), .count_only = true},
                 {record_keys::completed(name), false, revision_}},
       .epoch = epoch_},
      deadline);
  const registry::RangeResult& manifests = result.ranges[1];
  if (result.epoch != epoch_ || manifests.count != states_.size() ||
      manifests.revision > revision_ || result.ranges[2].count != states_.size()) {
    return {};
  }
  ShareView view = *this;
  view.revision_ = result.revision;
  for (const registry::Record& record : result.ranges[3].records) {
    view.record_keys_.insert(record.key);
    view.completed_ = net::decode<record::CompletedT>(record.value);
  }
  if (view.record_keys_.size() != result.ranges[0].count) return {};
  for (auto& [member, state] : view.states_) {
    const auto now = std::make_shared<record::MemberT>(*state);
    now->latest = offer.latest;
    now->offered = offer.offered;
    state = now;
  }
  view.choose_run(run_);
  return view;
}

ShareView ShareView::without_departed(registry::Directory& directory,
                                      const Deadline& deadline) const {
  std::set<RunId> runs;
  for (const auto& [member, state] : states_) runs.insert(state->run);
  registry::Transaction roll_call;
  for (const RunId run : runs) roll_call.reads.push_back({record_keys::states(run_.name, run)});
  const registry::Result result = directory.transact(std::move(roll_call), deadline);
  std::set<std::string_view> present;
  for (const registry::RangeResult& range : result.ranges) {
    for (const registry::Record& record : range.records) present.insert(record.key);
  }
  ShareView view = *this;
  for (const auto& [member, state] : states_) {
    const std::string state_key = record_keys::state(run_.name, state->run, member);
    if (present.contains(state_key)) continue;
    const std::string manifest_key = record_keys::manifest(run_.name, state->run, member);
    view.states_.erase(member);
    view.manifests_.erase(manifest_key);
    view.record_keys_.erase(state_key);
    view.record_keys_.erase(manifest_key);
  }
  view.choose_run(run_);
  return view;
}

std::vector<Member> ShareView::members() const {
  std::vector<Member> members;
  for (const auto& [member, state] : states_) {
    const auto manifest = manifests_.find(record_keys::manifest(run_.name, state->run, member));
    members.push_back({state, manifest != manifests_.end() ? manifest->second : nullptr});
  }
  return members;
}

void ShareView::choose_run(const TrainingRun& earlier) {
  // By id, and by whether its members are superseded: new ranks do not revive those.
  std::map<std::pair<RunId, bool>, TrainingRun> runs;
  for (const auto& [member, state] : states_) {
    const auto manifest = manifests_.find(record_keys::manifest(run_.name, state->run, member));
    if (state->since == 0 || manifest == manifests_.end()) continue;
    const std::pair key(state->run, is_superseded(completed_, *state));
    TrainingRun& run = runs.try_emplace(key, TrainingRun{run_.name, state->run}).first->second;
    run.members.push_back({state, manifest->second});
  }
  if (runs.empty()) {
    run_ = ShareView(run_.name).run_;
    if (!empty()) {
      run_.missing = "no rank has published; those that share it have yet to call publish()";
    } else if (!was_never_shared()) {
      run_.missing = "it was published, but its trainers have all ended";
    }
    return;
  }
  for (auto& [key, run] : runs) {
    const auto [id, superseded] = key;
    summarise(run);
    const auto saw_completion = [&](const Member& member) {
      return member.state->since <= completed_.revision;
    };
    if (!superseded && !run.complete() && id == completed_.run &&
        std::ranges::any_of(run.members, saw_completion)) {
      run.completed_at = completed_.revision;
      run.lost_ranks = true;
    }
    // A run that has been superseded stays so, even when its successor has gone.
    if (superseded ||
        (run.complete() && id != completed_.run && run.completed_at < completed_.revision)) {
      run.completed_at = 0;
      run.missing = "its newest run has gone, or has lost a rank";
    }
  }
  run_ = std::move(std::ranges::max_element(runs, {}, [](const auto& entry) {
                     return std::pair(entry.second.completed_at, last_joined(entry.second));
                   })->second);
  run_.layout = earlier.layout->is_of(run_.members) ? earlier.layout
                                                    : std::make_shared<RunLayout>(run_.members);
  if (!run_.complete()) return;
  // A rank that has restarted may reuse a version, even while its dead self is still listed.
  run_.completed_at =
      std::max(last_joined(run_), run_.id == completed_.run ? completed_.revision : 0);
}

void ShareView::record_completion(registry::Directory& directory, const Deadline& deadline) const {
  if (run_.completed_at <= completed_.revision) return;
  Completion completion{run_.id, run_.completed_at, run_.completed_at};
  for (const Member& member : run_.members) {
    completion.began_at = std::min(completion.began_at, member.state->since);
  }
  record_completed_run(directory, run_.name, completion, {}, deadline);
}

void ShareView::await_change(registry::Directory& directory, const Deadline& deadline) const {
  const registry::Result seen{
      .revision = revision_, .epoch = epoch_, .ranges = {{.count = record_keys_.size()}}};
  directory.await_change({changes(epoch_)}, seen, deadline);
}

}  // namespace shardwire::engine
