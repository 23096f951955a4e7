#include "engine/survey/completeness.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "layout/planning/coverage.hpp"

namespace shardwire {
namespace engine {
namespace {

/// `shape` is the key's, for when there is no shard to tell it.
std::optional<Gap> gap_of(const std::string& key, const Shape& shape, const Located& located) {
  if (!located.problem) return {};
  Gap gap{key, located.version, located.sharding ? located.first().type.shape : shape};
  if (located.problem->code() == ErrorCode::InvalidArgument) {
    gap.conflict = located.problem->what();
    return gap;
  }
  gap.regions = located.sharding ? located.sharding->gaps : layout::find_gaps(gap.shape, {});
  if (gap.regions.empty()) return {};
  return gap;
}

using KeyTypes = std::map<std::string_view, const TensorType*>;

bool has_published(const Member& member) {
  return member.manifest && member.state->since != 0;
}

VersionInfo describe_version(const std::string& name, std::int64_t world_size,
                             const std::vector<Member>& members, const KeyTypes& types,
                             std::uint64_t version) {
  std::vector<Member> offering;
  std::set<std::int64_t> offer;
  std::set<std::int64_t> passed;
  for (const Member& member : members) {
    if (!has_published(member)) continue;
    if (std::ranges::count(member.state->offered, version) > 0) {
      offering.push_back(member);
      offer.insert(member.state->rank);
    } else if (member.state->latest > version) {
      passed.insert(member.state->rank);
    }
  }
  VersionInfo info{version};
  for (std::int64_t rank = 0; rank < world_size; ++rank) {
    if (offer.contains(rank)) continue;
    (passed.contains(rank) ? info.passed_ranks : info.missing_ranks).push_back(rank);
  }
  const RunLayout layout(std::move(offering));
  for (const auto& [key, type] : types) {
    const std::string full_key = (name + '/').append(key);
    auto gap =
        gap_of(full_key, type->shape,
               check_located(full_key, layout.find(key, RunLayout::EmptyShards::Any), version));
    if (gap) info.gaps.push_back(std::move(*gap));
  }
  return info;
}

RunState state_of(const ShareView& share, const std::vector<Member>& members,
                  std::int64_t world_size) {
  if (const TrainingRun& read = share.run();
      read.complete() && read.id == members.front().state->run) {
    return read.lost_ranks ? RunState::Diminished : RunState::Current;
  }
  std::set<std::int64_t> published;
  for (const Member& member : members) {
    if (has_published(member)) published.insert(member.state->rank);
  }
  return std::ssize(published) < world_size ? RunState::Incomplete : RunState::Superseded;
}

}  // namespace

RunInfo describe_run(const ShareView& share, std::vector<Member> members) {
  std::ranges::stable_sort(members, {}, [](const Member& member) { return member.state->rank; });
  const record::MemberT& first = *members.front().state;
  RunInfo run{.id = format_id(first.run), .world_size = std::min(first.world_size, kMaxWorldSize)};
  run.state = state_of(share, members, run.world_size);

  KeyTypes types;
  std::set<const KeyList*> key_lists;
  std::set<std::uint64_t, std::greater<>> versions;
  for (const Member& member : members) {
    RankInfo& rank = run.ranks.emplace_back(RankInfo{member.state->rank});
    if (!has_published(member)) continue;
    rank.volume = member.manifest->owner.address;
    rank.versions = member.state->offered;
    versions.insert(rank.versions.begin(), rank.versions.end());
    const Manifest& manifest = *member.manifest;
    if (!key_lists.insert(manifest.keys.get()).second) continue;
    for (std::size_t entry = 0; entry < manifest.size(); ++entry) {
      types.try_emplace(manifest.key(entry), &manifest.form(entry).type);
    }
  }
  run.keys = types.size();
  for (const auto& [key, type] : types) run.bytes += count_bytes(type->shape, type->dtype);
  for (std::int64_t rank = 0; rank < run.world_size; ++rank) {
    if (!std::ranges::binary_search(run.ranks, rank, {}, &RankInfo::rank)) {
      run.absent_ranks.push_back(rank);
    }
  }
  for (const std::uint64_t version : versions) {
    run.versions.push_back(
        describe_version(share.run().name, run.world_size, members, types, version));
  }
  return run;
}

std::vector<Gap> gaps_of_puts(const std::string& key, const std::vector<ManifestPtr>& puts) {
  std::vector<Gap> gaps;
  for (std::span rest(puts); !rest.empty();) {
    const std::uint64_t version = rest.front()->version.number;
    auto gap = gap_of(key, {}, locate(key, take_newest(rest), version));
    if (!gap) break;
    gaps.push_back(std::move(*gap));
  }
  return gaps;
}

}  // namespace engine

std::string_view to_string(RunState state) {
  constexpr std::array kNames = {"current", "diminished", "incomplete", "superseded"};
  return kNames.at(static_cast<std::size_t>(state));
}

}  // namespace shardwire
