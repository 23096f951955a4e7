#include "engine/volume/membership.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "core/random.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/records/run_history.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

using registry::Range;

std::uint64_t hash_of(const std::string& name) {
  return mix_bytes(name.size(), name);
}

/// Erases what earlier runs left behind, if none of their members remains. Which run completed
/// last is kept, since the members of an older one may only be away.
registry::Transaction clean_up(const std::string& name) {
  return {.conditions = {{record_keys::members(name)}},
          .erases = {{record_keys::membership(name)}, {record_keys::pulls(name)}}};
}

void check_name_is_free(registry::Directory& directory, const std::string& name,
                        const Deadline& deadline) {
  registry::Transaction transaction = clean_up(name);
  transaction.reads = {
      {.key = record_keys::starting(record_keys::Table::Puts, name + '/'), .count_only = true},
      {record_keys::starting(record_keys::Table::Shares, name + '/')}};
  for (const std::string& outer : record_keys::ancestors(name)) {
    transaction.reads.push_back({record_keys::share(outer)});
  }
  const registry::Result result = directory.transact(std::move(transaction), deadline);
  if (result.ranges.front().count > 0) {
    invalid("cannot share '{0}': keys were put under '{0}/'; delete them first", name);
  }
  for (const registry::RangeResult& range : result.ranges) {
    for (const registry::Record& record : range.records) {
      if (record_keys::kind_of(record.key) != record_keys::ShareRecord::State) continue;
      invalid("cannot share '{}': its keys would mix with those of another share, '{}'", name,
              record_keys::name_in(record.key));
    }
  }
}

void join_named_run(registry::Directory& directory, const std::string& name, const std::string& run,
                    const record::MemberT& state, const Deadline& deadline) {
  // The first member sets the size of the run.
  const std::string size_key = record_keys::run_size(name, state.run);
  const record::RunSizeT mine{.run = state.run, .world_size = state.world_size, .name = run};
  registry::Result result = directory.transact(
      {.conditions = {{size_key, false}},
       .writes = {{size_key, net::encode(mine), true}, state_record(name, state)},
       .reads = {{size_key, false}}},
      deadline);
  if (result.committed) return;
  for (const registry::Record& record : result.ranges.front().records) {
    const std::int64_t size = net::decode<record::RunSizeT>(record.value).world_size;
    if (size != state.world_size) {
      invalid("cannot share '{}' with world size {}: its run has {}; name another run", name,
              state.world_size, size);
    }
  }
  directory.transact({.writes = {state_record(name, state)}}, deadline);
}

/// The newest run, if this rank may join it. Otherwise the rank opens one.
std::optional<RunId> open_run(registry::Directory& directory, const std::string& name,
                              const record::MemberT& state, const registry::Result& membership,
                              const Deadline& deadline) {
  const auto& newest = membership.ranges[0].records;
  const bool claimed = membership.ranges[1].count > 0;
  if (newest.empty() || claimed) return {};
  const auto run = net::decode<record::RunSizeT>(newest.front().value);
  if (run.world_size != state.world_size) return {};
  // A condition, since etcd answers that without sending every member.
  const registry::Transaction if_empty{.conditions = {{record_keys::run(name, run.run)}}};
  if (directory.transact(if_empty, deadline).committed) return {};
  return run.run;
}

bool try_claim(registry::Directory& directory, const std::string& name, std::uint64_t job,
               record::MemberT& state, NameConflicts& conflicts, const Deadline& deadline) {
  const std::string newest_key = record_keys::newest_run(name, job);
  const std::string claim_key = record_keys::claim(name, job, state.rank);
  // An earlier try may have succeeded though its answer was lost.
  const registry::Result membership =
      directory.transact({.reads = {{newest_key, false},
                                    {claim_key, false},
                                    {record_keys::state(name, state.run, state.id), false}}},
                         deadline);
  if (membership.ranges[2].count > 0) {
    directory.transact({.writes = {state_record(name, state)}}, deadline);
    return true;
  }
  registry::Transaction claim{.conditions = {{newest_key, false, membership.ranges[0].revision},
                                             {claim_key, false, membership.ranges[1].revision}}};
  // If the session was lost with that answer, only the claim is left.
  const auto& claims = membership.ranges[1].records;
  const auto claimant =
      claims.empty() ? record::MemberT{} : net::decode<record::MemberT>(claims.front().value);
  const bool mine = claimant.id == state.id;
  if (!mine && !claims.empty()) {
    const Range all{.key = record_keys::claims(name, job), .count_only = true};
    const std::uint64_t count = directory.transact({.reads = {all}}, deadline).ranges.front().count;
    if (std::cmp_less(count, claimant.world_size)) conflicts.check_rank(claimant, deadline);
  }
  const auto open = mine ? state.run : open_run(directory, name, state, membership, deadline);
  state.run = open.value_or(RunId{random_id()});
  if (!open) claim.erases = {{record_keys::claims(name, job)}};
  // Neither record is restored: without a dead rank's claim, a later job could join this run.
  // Writing the run again fails the claim of a rank that found it without members meanwhile.
  if (!open || mine) {
    const record::RunSizeT newest{.run = state.run, .world_size = state.world_size};
    claim.writes = {{newest_key, net::encode(newest), true, registry::Keeper::Nobody}};
  }
  claim.writes.push_back({claim_key, net::encode(state), true, registry::Keeper::Nobody});
  claim.writes.push_back(state_record(name, state));
  return directory.transact(std::move(claim), deadline).committed;
}

}  // namespace

registry::Record state_record(const std::string& name, const record::MemberT& state) {
  return {record_keys::state(name, state.run, state.id), net::encode(state)};
}

record::MemberT join_run(VolumeCore& volume, const std::string& name, const ShareOptions& options,
                         NameConflicts& conflicts, const Deadline& deadline) {
  registry::Directory& directory = *volume.directory;
  check_name_is_free(directory, name, deadline);
  record::MemberT state{.id = MemberId{random_id()},
                        .run = options.run.empty() ? RunId::None : RunId{hash_of(options.run)},
                        .rank = options.rank,
                        .world_size = options.world_size,
                        .volume = volume.data_path.address().id};
  conflicts.check_name(state, deadline);
  if (options.run.empty()) {
    while (!try_claim(directory, name, hash_of(options.job), state, conflicts, deadline)) {
      deadline.check("claiming a rank");
    }
  } else {
    join_named_run(directory, name, options.run, state, deadline);
  }
  // Should this run be superseded, its own members will tell a registry that has forgotten.
  directory.follow(record_keys::completed(name));
  return state;
}

bool record_completion(registry::Directory& directory, const std::string& name,
                       const record::MemberT& state, const Deadline& deadline) {
  const std::string key = record_keys::completed(name);
  // Counting first spares all but the last few ranks from reading every other's state.
  const Range manifests{
      .key = record_keys::manifests(name, state.run), .count_only = true, .upper_bound = true};
  const registry::Result last = directory.transact({.reads = {{key, false}, manifests}}, deadline);
  const record::CompletedT known = completed_in(last.ranges.front());
  if (is_superseded(known, state)) return true;
  if (known.run == state.run && known.revision >= state.since) return true;
  if (std::cmp_less(last.ranges.back().count, state.world_size)) return false;

  // Of ranks that first publish together, only the last to say so has to read the others.
  const Range states{record_keys::states(name, state.run)};
  if (known.run != state.run) {
    const Range own{.key = record_keys::state(name, state.run, state.id), .count_only = true};
    const registry::Result newest =
        directory.transact({.reads = {{.key = states.key, .count_only = true}, own}}, deadline);
    if (newest.ranges.front().revision > newest.ranges.back().revision) return false;
  }
  const auto result = directory.transact({.reads = {states}}, deadline);
  std::set<std::int64_t> published;
  Completion completion{.run = state.run, .began_at = state.since};
  for (const registry::Record& record : result.ranges.front().records) {
    const auto member = net::decode<record::MemberT>(record.value);
    if (member.since == 0 || is_superseded(known, member)) continue;
    published.insert(member.rank);
    completion.began_at = std::min(completion.began_at, member.since);
    completion.completed_at = std::max(completion.completed_at, member.since);
  }
  if (std::ssize(published) < state.world_size) return false;
  record_completed_run(directory, name, completion, last.ranges.front(), deadline);
  return true;
}

void leave_run(registry::Directory& directory, const std::string& name,
               const record::MemberT& state, const Deadline& deadline) {
  directory.unfollow(record_keys::completed(name));
  directory.post({.erases = {{record_keys::state(name, state.run, state.id)},
                             {record_keys::manifest(name, state.run, state.id)}}});
  registry::Transaction cleaning = clean_up(name);
  cleaning.patient = false;
  directory.transact(std::move(cleaning), deadline);
}

}  // namespace shardwire::engine
