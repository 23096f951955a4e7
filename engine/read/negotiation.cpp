// ShareReader::acquire: how a reader, its group and its sources come to one version.
#include <algorithm>
#include <set>
#include <utility>

#include "core/text.hpp"
#include "engine/read/group.hpp"
#include "engine/read/retry.hpp"
#include "engine/read/share_reader.hpp"

namespace shardwire::engine {
namespace {

/// A wait ends after a slice, to notice a new run and to hear from the group. Slices double.
constexpr Seconds kFirstSlice{0.05};
constexpr Seconds kLongestSlice{1};
/// A rank whose time runs out waits only briefly for the others' votes.
constexpr Seconds kLongestSliceInGroup{0.2};
/// How long the registry gets to confirm that a volume which does not answer has gone.
constexpr Seconds kDepartureLimit{1};
/// Each try may cost `failover_after`.
constexpr int kMostTriesAtRelays = 8;
constexpr std::size_t kMostRanksNamed = 16;

std::vector<ManifestId> manifest_ids(const TrainingRun& run) {
  std::vector<ManifestId> ids;
  ids.reserve(run.members.size());
  for (const Member& member : run.members) ids.push_back(member.manifest->id);
  return ids;
}

}  // namespace

/// Rounds of asking every source for the target version, and raising the target to the highest
/// answer. A reader therefore holds a version only while it waits for sources that have yet to
/// reach it, and those wait only for readers of lower versions: no wait is part of a cycle.
class ShareReader::Negotiation {
 public:
  Negotiation(ShareReader& reader, LeaseSet& leases, const Wanted& wanted, ShareViewPtr view,
              const Deadline& deadline)
      : reader_(reader),
        leases_(leases),
        wanted_(wanted),
        deadline_(deadline),
        given_view_(std::move(view)) {}

  std::optional<std::uint64_t> run() {
    for (State state = step(State::Asking); state != State::Agreed; state = step(state)) {
      if (!wanted_.waits_for_version) return {};
      leases_.begin_waiting();
    }
    leases_.begin_read();
    reader_.run_version_ = vote_.wanted();
    return vote_.version;
  }

 private:
  /// What the last exchange of votes has left this rank to do.
  enum class State : std::uint8_t {
    Asking,      ///< Ask at once: it is the first round, or the turn of another rank to catch up.
    Waiting,     ///< Wait for the trainers to publish, and then ask.
    RunsDiffer,  ///< All ranks are ready, for different runs. Only the registry can change that.
    Agreed,
  };

  /// One round: waits as `state` says, asks the sources, and votes.
  State step(State state) {
    const std::exception_ptr failure = attempt([&] {
      if (state != State::Asking) pause(state);
      if (view_) deadline_.check(activity());
      try {
        retry_with_other_sources(deadline_, [this] { return ask_sources(); });
      } catch (const Error& error) {
        if (error.code() != ErrorCode::Timeout || !view_) throw;
        // Which request the deadline fell on is chance, so the reason for the wait is given too.
        fail(ErrorCode::Timeout, "{}, while {}", error.what(), activity());
      }
    });
    const auto voted = Clock::now();
    const std::vector<Vote> votes =
        wanted_.group.exchange(Group::Step::Round, vote_, failure, deadline_);
    if (!wanted_.group.is_alone()) reader_.waited_ += Clock::now() - voted;

    const auto same_run = [&](const Vote& other) { return other.same_start(vote_); };
    const auto same_version = [&](const Vote& other) { return other.version == vote_.version; };
    const bool all_ready = std::ranges::all_of(votes, &Vote::ready);
    const bool one_run = std::ranges::all_of(votes, same_run);
    if (all_ready && one_run && std::ranges::all_of(votes, same_version)) return State::Agreed;
    State next = vote_.ready ? State::Asking : State::Waiting;
    for (const Vote& other : votes) {
      if (!same_run(other) || other.version <= vote_.version) continue;
      vote_.version = other.version;
      raised_ = vote_;
      next = State::Asking;
    }
    return all_ready && !one_run ? State::RunsDiffer : next;
  }

  void pause(State state) {
    if (wanted_.is_poll) fail(ErrorCode::Timeout, "timed out after 0 s {}", activity());
    const auto start = Clock::now();
    if (state == State::RunsDiffer) {
      deadline_.sleep(kFirstSlice);
    } else if (!silence_) {
      wait();
    }
    reader_.waited_ += Clock::now() - start;
  }

  bool run_changes_soon() {
    leases_.release();
    const Deadline soon = deadline_.within(kDepartureLimit);
    const std::vector<ManifestId> before = manifest_ids(view_->run());
    while (!soon.expired()) {
      view_->await_change(*reader_.context_.directory, soon);
      if (deadline_.expired()) break;
      view_ = reader_.context_.catalog.find_share(reader_.name_, deadline_);
      if (manifest_ids(view_->run()) != before) return true;
    }
    return false;
  }

  /// Sets the vote. Returns why to plan again, if a volume was lost.
  std::optional<Error> ask_sources() {
    vote_.ready = false;
    silence_.reset();
    view_ = given_view_ ? std::exchange(given_view_, nullptr)
                        : reader_.context_.catalog.find_share(reader_.name_, deadline_);
    reader_.name_is_unknown_ = view_->was_never_shared();
    std::optional<datapath::SourceFailure> failure;
    try {
      failure = ask_trainers();
    } catch (const Error& error) {
      const bool lost = error.code() == ErrorCode::PeerLost;
      if (!lost && error.code() != ErrorCode::VersionRevoked) throw;
      if (ask_relays()) return {};
      if (lost && run_changes_soon()) return error;
      throw;
    }
    if (failure && failure->silent) {
      // A restarted job may have replaced it, which the next round will see, after the vote.
      silence_ = std::exchange(failure, {})->error;
      log(LogLevel::Debug, fmt::format("asking again after: {}", silence_->what()));
      answer_limit_ *= 2;
      leases_.release();
    }
    if (vote_.ready || ask_relays() || !failure) return {};
    return failure->error;
  }

  bool ask_relays() {
    if (wanted_.relays == nullptr) return false;
    const TrainingRun& run = view_->run();
    std::uint64_t lowest = wanted_.min_version;
    if (run.complete()) {
      if (!wanted_.exact && !run.lost_ranks) lowest = std::max(lowest, run.version());
      if (lowest > run.reached) return false;
    }
    auto run_versions = wanted_.relays->look(*view_, wanted_.own_member, deadline_);
    if (wanted_.held && wanted_.held->completed_at >= view_->last_completion()) {
      const RunVersion held = *wanted_.held;
      run_versions.insert(std::ranges::lower_bound(run_versions, held, std::greater{}), held);
    }
    const auto chosen = std::ranges::find_if(run_versions, [&](const RunVersion& offer) {
      if (offer.version < lowest || (wanted_.exact && offer.version != lowest)) return false;
      if (offer.version < lowest_wanted(offer.completed_at, offer.run)) return false;
      if (raised_.same_start(offer) && offer.version < raised_.version) return false;
      return offer == wanted_.held || lease_relays(offer);
    });
    if (chosen == run_versions.end()) return false;
    vote_ = {*chosen, true};
    return true;
  }

  bool lease_relays(const RunVersion& run_version) {
    // The reservations at the trainers last until this succeeds.
    LeaseSet leases(reader_.context_);
    SourceIds avoid;
    bool leased = false;
    int tries = 0;
    retry_with_other_sources(deadline_, [&]() -> std::optional<Error> {
      const TrainingRun& run = wanted_.relays->choose(run_version, avoid, deadline_);
      if (run.members.empty() || reader_.plan_for(run, wanted_, planned_by_)) return {};
      try {
        leases.ask(*reader_.plan_, run_version.version, reader_.context_.failover_after, deadline_);
      } catch (const Error& error) {
        if (transport::recovery_for(error) == transport::Recovery::None) throw;
      }
      const std::size_t avoided = avoid.size();
      for (const PlanSource& source : reader_.plan_->sources()) {
        if (!leases.at(source).covers(source, run_version.version)) avoid.insert(source.id());
      }
      leased = avoid.size() == avoided;
      if (leased || ++tries == kMostTriesAtRelays) return {};
      return Error(ErrorCode::VersionRevoked, "a worker does not grant the version it reshares");
    });
    if (leased) leases_.replace_with(leases);
    return leased;
  }

  [[nodiscard]] std::uint64_t lowest_wanted(std::uint64_t completed_at, RunId run) const {
    const auto& held = wanted_.newer_than;
    if (!held || held->completed_at != completed_at || held->run != run) return wanted_.min_version;
    return std::max({wanted_.min_version, held->version, held->version + 1});
  }

  std::optional<datapath::SourceFailure> ask_trainers() {
    const TrainingRun& run = view_->run();
    if (const auto why =
            run.complete() ? reader_.plan_for(run, wanted_, planned_by_) : run.missing) {
      if (!wanted_.waits_for_ranks) {
        fail(ErrorCode::Incomplete, "'{}' cannot be read: {}", run.name, *why);
      }
      unreadable_ = *why;
      leases_.release();
      reader_.plan_.reset();
      vote_ = {};
      return {};
    }
    // A version that was retracted may be restored. With no lease held, starting over is safe.
    const bool starts_over = wanted_.group.is_alone() && leases_.holds_none();
    if (starts_over || !vote_.same_start({run.completed_at, run.id})) {
      const std::uint64_t lowest = lowest_wanted(run.completed_at, run.id);
      vote_ = {
          {run.completed_at, run.id, wanted_.exact ? lowest : std::max(lowest, run.version())}};
    }
    // A poll has no time for it here, and one that reshares may never read from the trainers.
    if (!wanted_.is_poll && wanted_.relays == nullptr) {
      if (auto failure = leases_.connect(*reader_.plan_, answer_limit_, deadline_)) return failure;
    }
    while (true) {
      if (auto failure = leases_.ask(*reader_.plan_, vote_.version, answer_limit_, deadline_))
        return failure;
      const std::uint64_t highest = std::max(vote_.version, leases_.highest_version());
      if (wanted_.exact && highest > wanted_.min_version) {
        fail(ErrorCode::VersionRevoked, "version {} is no longer offered; the next is {} or later",
             wanted_.min_version, highest);
      }
      if (highest == vote_.version) break;
      vote_.version = highest;
      deadline_.check("catching up with the trainers");
    }
    vote_.ready = leases_.granted() && leases_fit(run);
    return {};
  }

  /// Whether the plan knows the leased manifests, and the ranks it skips have the version too.
  [[nodiscard]] bool leases_fit(const TrainingRun& run) const {
    for (const PlanSource& source : reader_.plan_->sources()) {
      if (!leases_.at(source).covers(source, vote_.version)) return false;
    }
    std::set<std::int64_t> ranks;
    std::set<std::int64_t> arrived;
    for (const auto& [state, manifest] : run.members) {
      ranks.insert(state->rank);
      if (state->latest >= vote_.version || leases_.holds({manifest->owner.id, state->id})) {
        arrived.insert(state->rank);
      }
    }
    return arrived == ranks;
  }

  void wait() {
    const Deadline slice = deadline_.within(slices_.next());
    if (!leases_.granted()) {
      leases_.await_version(vote_.version, slice);
      return;
    }
    if (vote_.run != RunId::None && holds_replaced_manifest()) {
      leases_.release();
      return;
    }
    // Other workers' records lie outside the range that is watched.
    const bool needs_slices =
        !wanted_.group.is_alone() || wanted_.relays != nullptr || vote_.run != RunId::None;
    view_->await_change(*reader_.context_.directory, needs_slices ? slice : deadline_);
  }

  /// A lease can outlive its manifest, which no look-up will then return.
  [[nodiscard]] bool holds_replaced_manifest() const {
    const auto current =
        manifest_ids(reader_.context_.catalog.find_share(reader_.name_, deadline_)->run());
    return std::ranges::any_of(leases_.all(), [&](const auto& entry) {
      return std::ranges::find(current, entry.second.state().manifest) == current.end();
    });
  }

  [[nodiscard]] std::string describe_late_ranks(const TrainingRun& run) const {
    std::set<std::int64_t> late;
    for (const Member& member : run.members) late.insert(member.state->rank);
    for (const Member& member : run.members) {
      if (member.state->latest >= vote_.version) late.erase(member.state->rank);
    }
    std::vector<std::string> ranks;
    ranks.reserve(late.size());
    for (const std::int64_t rank : late) ranks.push_back(std::to_string(rank));
    if (ranks.empty()) return {};
    return fmt::format(", and it is not published by rank {}", join(ranks, ", ", kMostRanksNamed));
  }

  [[nodiscard]] std::string activity() const {
    const TrainingRun& run = view_->run();
    if (vote_.run == RunId::None) return "waiting for the trainers: " + unreadable_;
    if (silence_)
      return fmt::format("waiting for a volume that does not answer: {}", silence_->what());
    const bool restarted = wanted_.min_version > run.reached + 1 && !wanted_.exact;
    return fmt::format(
        "waiting for version {}{}; all ranks have reached {}{}{}", vote_.version,
        wanted_.exact ? "" : " or later", run.reached, describe_late_ranks(run),
        restarted ? " (newer=True also follows a job that has restarted from an earlier step)"
                  : "");
  }

  ShareReader& reader_;
  LeaseSet& leases_;
  const Wanted& wanted_;
  const Deadline& deadline_;
  const Deadline planned_by_ = wanted_.planned_by.value_or(deadline_);
  ShareViewPtr given_view_;
  ShareViewPtr view_;
  Vote vote_;
  Vote raised_;  ///< By another rank of the group.
  Backoff slices_{kFirstSlice, wanted_.group.is_alone() ? kLongestSlice : kLongestSliceInGroup};
  Seconds answer_limit_ = std::min(kLongestSlice, reader_.context_.failover_after);
  std::string unreadable_;        ///< Why the run cannot be read, while the vote has none.
  std::optional<Error> silence_;  ///< If that is what ended the last round.
};

std::optional<std::uint64_t> ShareReader::acquire(LeaseSet& leases, const Wanted& wanted,
                                                  ShareViewPtr view, const Deadline& deadline) {
  waited_ = {};
  return Negotiation(*this, leases, wanted, std::move(view), deadline).run();
}

}  // namespace shardwire::engine
