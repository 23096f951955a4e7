#include "engine/read/relay_selector.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/log.hpp"
#include "engine/records/record_keys.hpp"

namespace shardwire::engine {
namespace {

/// Each link of a chain adds the time of one wave.
constexpr std::size_t kLongestChain = 16;

RunVersion run_version_of(const record::RelayT& relay) {
  return {relay.completed_at, relay.run, relay.version};
}

/// Whom the one that arrives at `position`, above 0, reads from. None gets more than two readers.
std::size_t parent_of(std::size_t position, std::size_t chain) {
  if (position < chain) return position - 1;
  // A second reader halves the pace of all behind it, so they are added from the end.
  if (position < 2 * chain) return (2 * chain) - 1 - position;
  return chain + ((position - (2 * chain)) / 2);
}

}  // namespace

void RelaySelector::reset(bool verified) {
  verified_ = verified;
  learn({}, {});
}

void RelaySelector::learn(std::vector<registry::Record> records, MemberId self) {
  std::ranges::stable_sort(records, {}, &registry::Record::revision);
  relays_.clear();
  chosen_for_.reset();
  for (const registry::Record& record : records) {
    const auto relay = net::decode<record::RelayT>(record.value);
    if (relay.member == self) {
      own_layout_ = relay.layout;
    } else if (relay.verified || !verified_) {
      relays_.push_back(relay);
    }
  }
}

std::vector<RunVersion> RelaySelector::look(const ShareView& view, MemberId self,
                                            const Deadline& deadline) {
  auto result = context_.directory->transact({.reads = {{record_keys::relays(name_)}}}, deadline);
  learn(std::move(result.ranges.front().records), self);
  std::set<RunVersion, std::greater<>> run_versions;
  for (const record::RelayT& relay : relays_) run_versions.insert(run_version_of(relay));
  if (run_versions.empty()) return {};
  const std::uint64_t newest = std::max(view.last_completion(), run_versions.begin()->completed_at);
  std::erase_if(run_versions,
                [&](const RunVersion& run_version) { return run_version.completed_at != newest; });
  return {run_versions.begin(), run_versions.end()};
}

void RelaySelector::joined(std::vector<registry::Record> records, MemberId self,
                           std::size_t waves) {
  learn(std::move(records), self);
  chain_length_ = std::clamp<std::size_t>(waves, 1, kLongestChain);
}

std::vector<record::RelayT> RelaySelector::pick(const RunVersion& run_version,
                                                const SourceIds& avoid) const {
  const datapath::SourceHealth::Ranks suspects = context_.data_path.health().suspects();
  const auto suspicion = [&](const record::RelayT* relay) {
    return datapath::SourceHealth::rank_of(suspects, relay->volume);
  };
  // The least suspected of each layout.
  std::map<std::uint64_t, std::vector<const record::RelayT*>> by_layout;
  for (const record::RelayT& relay : relays_) {
    if (run_version_of(relay) != run_version || avoid.contains({relay.volume, relay.member}))
      continue;
    auto& alike = by_layout[relay.layout];
    if (!alike.empty() && suspicion(&relay) < suspicion(alike.front())) alike.clear();
    if (alike.empty() || suspicion(&relay) == suspicion(alike.front())) alike.push_back(&relay);
  }
  const auto own = by_layout.find(own_layout_);
  const bool own_suffices = own != by_layout.end() && suspicion(own->second.front()) == 0;
  std::vector<record::RelayT> picks;
  for (const auto& [layout, alike] : by_layout) {
    if (layout != own_layout_ && own_suffices) continue;
    picks.push_back(*alike[parent_of(alike.size(), chain_length_)]);
  }
  return picks;
}

void RelaySelector::fetch_manifests(const std::vector<record::RelayT>& picks,
                                    const Deadline& deadline) {
  std::map<ManifestId, ManifestPtr> earlier = std::exchange(manifests_, {});
  std::vector<registry::Range> reads;
  for (const record::RelayT& relay : picks) {
    if (auto kept = earlier.extract(relay.manifest)) {
      manifests_.insert(std::move(kept));
    } else {
      reads.push_back({record_keys::relay_manifest(name_, relay.manifest), false});
    }
  }
  if (reads.empty()) return;
  try {
    const registry::Result result = context_.directory->transact(
        {.reads = std::move(reads), .patient = false}, deadline.within(context_.failover_after));
    std::vector<ByteSpan> values;
    for (const registry::RangeResult& range : result.ranges) {
      if (!range.records.empty()) values.emplace_back(range.records.front().value);
    }
    for (const ManifestPtr& manifest :
         context_.catalog.manifests().read(values, deadline.within(context_.failover_after))) {
      if (manifest) manifests_.emplace(manifest->id, manifest);
    }
  } catch (const Error& error) {
    if (!registry::is_outage(error)) throw;
    log(LogLevel::Warning,
        fmt::format("reading '{}' without other workers: {}", name_, error.what()));
    std::erase_if(relays_, [&](const auto& relay) { return !manifests_.contains(relay.manifest); });
  }
}

const TrainingRun& RelaySelector::choose(const RunVersion& run_version, const SourceIds& avoid,
                                         const Deadline& deadline) {
  if (chosen_for_ && chosen_for_->first == run_version && chosen_for_->second == avoid)
    return chosen_;
  std::vector<record::RelayT> picks;
  for (bool some_have_gone = true; some_have_gone;) {
    picks = pick(run_version, avoid);
    fetch_manifests(picks, deadline);
    some_have_gone = false;
    for (const record::RelayT& picked : picks) {
      if (manifests_.contains(picked.manifest)) continue;
      std::erase_if(relays_, [&](const auto& relay) { return relay.member == picked.member; });
      some_have_gone = true;
    }
  }
  chosen_ = {.name = name_,
             .id = run_version.run,
             .completed_at = run_version.completed_at,
             .missing = "only other workers offer it",
             .lost_ranks = true,
             .is_of_workers = true,
             .reached = run_version.version};
  for (const record::RelayT& relay : picks) {
    chosen_.members.push_back(
        {std::make_shared<record::MemberT>(record::MemberT{.id = relay.member}),
         manifests_.at(relay.manifest)});
  }
  chosen_.layout = std::make_shared<RunLayout>(chosen_.members);
  chosen_for_.emplace(run_version, avoid);
  return chosen_;
}

}  // namespace shardwire::engine
