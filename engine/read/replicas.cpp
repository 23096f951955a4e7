#include "engine/read/replicas.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "datapath/peers/requests.hpp"
#include "engine/memory/publication_digests.hpp"
#include "engine/read/read_context.hpp"
#include "layout/planning/tiling.hpp"
#include "layout/sample.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

/// Fingerprints are at hand, so an owner that takes longer is frozen or cut off.
constexpr Seconds kFingerprintLimit{1};
/// Each request for digests is answered soon enough to tell that too.
constexpr std::int64_t kBytesPerDigestRequest = 256 * kMiB;
constexpr std::size_t kShardsInARound = 1 << 19;

}  // namespace

/// One round of questions to the owners.
class Replicas::Comparison {
 public:
  Comparison(const Replicas& replicas, std::span<const Stretch> stretches, bool exact)
      : replicas_(replicas), stretches_(stretches), exact_(exact), sums_(stretches.size()) {
    for (std::size_t number = 0; number < stretches.size(); ++number) {
      const std::vector<std::size_t>& owners = *stretches[number].overlap->owners;
      sums_[number].resize(owners.size());
      for (std::size_t position = 0; position < owners.size(); ++position) ask(number, position);
    }
  }

  /// A stretch on which two owners disagree, with those two alone.
  struct Difference {
    Stretch stretch;
    std::size_t first = 0;
    std::size_t second = 0;
  };

  std::optional<Difference> run(datapath::DataPath& data_path, std::uint64_t version,
                                const datapath::SourceHealth::Ranks& suspects, Seconds limit,
                                const Deadline& deadline) {
    datapath::Requests requests(data_path);
    for (auto& [number, questions] : questions_) {
      const Owner& owner = replicas_.owners_[number];
      if (suspects.contains(owner.address.id)) continue;
      for (Question& question : questions) {
        question.request.member = owner.member;
        question.request.version = version;
        question.request.exact = exact_;
        requests.send({.peer = data_path.peer(owner.address),
                       .verb = wire::Verb::Fingerprint,
                       .body = net::encode(question.request),
                       .on_reply = [&](const net::Reply& reply) { accept(question, reply); },
                       .reconnect = [&] { return data_path.peer(owner.address); }});
      }
    }
    requests.wait(limit, deadline);
    return find_difference();
  }

 private:
  struct Question {
    wire::FingerprintRequestT request;
    std::vector<std::optional<std::uint64_t>*> answers;
    std::int64_t bytes = 0;
  };

  void ask(std::size_t number, std::size_t position) {
    const Stretch& stretch = stretches_[number];
    const Overlap& overlap = *stretch.overlap;
    const Entry entry = stretch.entry(position);
    std::deque<Question>& questions = questions_[(*overlap.owners)[position]];
    if (questions.empty() || questions.back().bytes >= kBytesPerDigestRequest)
      questions.emplace_back();
    Question& question = questions.back();
    if (exact_) question.bytes += entry.form().bytes();

    wire::DigestPartT part{.manifest = entry.manifest->id, .entry = entry.number};
    if (overlap.box) {
      part.selection = flatten(exact_ ? *overlap.box : layout::thinned(*overlap.box));
    } else {
      part.entries = stretch.keys;
    }
    question.request.parts.push_back(std::make_unique<wire::DigestPartT>(std::move(part)));
    question.answers.push_back(&sums_[number][position]);
  }

  static void accept(const Question& question, const net::Reply& reply) {
    if (reply.error) return;
    const auto sums = net::decode<wire::DigestsT>(reply.body()).sums;
    if (sums.size() != question.answers.size())
      invalid("a volume sent too few or too many digests");
    for (std::size_t i = 0; i < sums.size(); ++i) *question.answers[i] = sums[i];
  }

  [[nodiscard]] std::optional<Difference> find_difference() const {
    for (std::size_t number = 0; number < sums_.size(); ++number) {
      const auto& sums = sums_[number];
      const auto first =
          std::ranges::find_if(sums, [](const auto& sum) { return sum.has_value(); });
      const auto odd =
          std::find_if(first, sums.end(), [&](const auto& sum) { return sum && sum != *first; });
      if (odd == sums.end()) continue;
      return Difference{stretches_[number], static_cast<std::size_t>(first - sums.begin()),
                        static_cast<std::size_t>(odd - sums.begin())};
    }
    return {};
  }

  const Replicas& replicas_;
  std::span<const Stretch> stretches_;
  bool exact_;
  std::vector<std::vector<std::optional<std::uint64_t>>> sums_;  ///< By stretch and owner.
  std::map<std::size_t, std::deque<Question>> questions_;        ///< By owner.
};

Replicas::Replicas(std::span<const Located> located) {
  std::vector<std::pair<std::string_view, const Located*>> keys;
  for (const Located& key : located) {
    if (key.locations().size() < 2) continue;
    const auto [overlaps, added] = overlaps_.try_emplace(key.sharding);
    if (added && (key.problem || key.sharding->copies > 1)) {
      find_overlaps(*key.sharding, overlaps->second);
    }
    if (!overlaps->second.empty()) keys.emplace_back(key.entry(key.locations()[0]).key(), &key);
  }
  std::ranges::sort(keys);

  std::map<const std::vector<std::size_t>*, std::size_t> last_stretches;  // By owners.
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (i > 0 && keys[i].first == keys[i - 1].first) continue;
    const Located& key = *keys[i].second;
    for (const Overlap& overlap : overlaps_.at(key.sharding)) {
      digest_cost_ += digest_cost(overlap.shards.front()->form->bytes());
      const auto [last, added] = last_stretches.try_emplace(overlap.owners);
      if (!added && extend(stretches_[last->second], overlap, key)) continue;
      last->second = stretches_.size();
      Stretch& stretch = stretches_.emplace_back(Stretch{&overlap});
      for (const ShardLocation* shard : overlap.shards) {
        stretch.firsts.push_back(key.entry(*shard).number);
      }
    }
  }
}

bool Replicas::extend(Stretch& stretch, const Overlap& overlap, const Located& key) {
  if (stretch.overlap->box || overlap.box) return false;
  for (std::size_t position = 0; position < overlap.shards.size(); ++position) {
    Entry next = stretch.entry(position);
    next.number += stretch.keys;
    if (key.entry(*overlap.shards[position]) != next) return false;
  }
  ++stretch.keys;
  return true;
}

void Replicas::find_overlaps(const Sharding& sharding, std::vector<Overlap>& overlaps) {
  const Shape& shape = sharding.locations.front().form->type.shape;
  std::map<layout::Selection, std::vector<const ShardLocation*>> by_selection;
  for (const ShardLocation& location : sharding.locations) {
    if (location.form->per_rank || location.form->is_empty()) continue;
    by_selection[location.selection()].push_back(&location);
  }

  std::vector<const ShardLocation*> distinct;
  std::vector<const layout::Selection*> selections;
  std::int64_t held = 0;
  for (auto& [selection, same] : by_selection) {
    std::ranges::stable_sort(same, {}, &ShardLocation::rank);
    if (same.size() > 1) overlaps.push_back(overlap_of(same, {}));
    distinct.push_back(same.front());
    selections.push_back(&selection);
    held = checked_add(held, layout::count_selected(selection));
  }
  if (held <= count_elements(shape)) return;

  const layout::ShardIndex index(shape, selections);
  for (std::size_t left = 0; left < distinct.size(); ++left) {
    const layout::Holding holding{selections[left]};
    for (const std::size_t right : index.near(*selections[left])) {
      if (right <= left) continue;
      layout::tile(shape, *selections[right], {&holding, 1},
                   [&](layout::Box box, std::span<const std::size_t> holdings) {
                     if (holdings.empty()) return;
                     overlaps.push_back(overlap_of({distinct[left], distinct[right]},
                                                   layout::select(layout::to_slice(box), shape)));
                   });
    }
  }
}

Replicas::Overlap Replicas::overlap_of(std::vector<const ShardLocation*> shards,
                                       std::optional<layout::Selection> box) {
  std::ranges::stable_sort(shards, {}, &ShardLocation::rank);
  std::vector<std::size_t> owners;
  for (const ShardLocation* shard : shards) {
    const auto [known, added] = owner_numbers_.try_emplace(shard->source(), owners_.size());
    if (added) owners_.push_back({shard->manifest->owner, shard->member, shard->rank});
    owners.push_back(known->second);
  }
  return {&*owner_sets_.insert(std::move(owners)).first, std::move(shards), std::move(box)};
}

void Replicas::compare(ReadContext& context, std::uint64_t version, bool exact,
                       const Deadline& deadline) const {
  if (stretches_.empty()) return;
  const auto suspects = context.data_path.health().suspects();
  const auto differ = [&](std::span<const Stretch> stretches, bool exactly) {
    const Seconds limit = exactly && exact ? context.failover_after
                                           : std::min(context.failover_after, kFingerprintLimit);
    return Comparison(*this, stretches, exactly)
        .run(context.data_path, version, suspects, limit, deadline);
  };

  // In rounds, since the questions for all shards of a large run would take gigabytes.
  const auto differ_by_key = [&](std::span<const Stretch> stretches, bool exactly) {
    std::vector<Stretch> singles;
    std::size_t shards = 0;
    for (const Stretch& stretch : stretches) {
      for (std::uint32_t key = 0; key < stretch.keys; ++key) {
        Stretch& single = singles.emplace_back(Stretch{stretch.overlap, stretch.firsts});
        for (std::uint32_t& entry : single.firsts) entry += key;
        shards += single.firsts.size();
        if (shards < kShardsInARound) continue;
        if (auto found = differ(std::exchange(singles, {}), exactly)) return found;
        shards = 0;
      }
    }
    return differ(singles, exactly);
  };

  auto found = differ(stretches_, false);
  if (found) found = differ_by_key({&found->stretch, 1}, false).value_or(*found);
  if (!found && (exact || digest_cost_ <= kCheapDigests)) found = differ_by_key(stretches_, true);
  if (!found) return;

  const auto name = [&](std::size_t position) {
    const Owner& owner = owners_[(*found->stretch.overlap->owners)[position]];
    return owner.member != MemberId::None ? fmt::format("rank {}", owner.rank)
                                          : "the volume at " + owner.address.address;
  };
  const Overlap& overlap = *found->stretch.overlap;
  const Entry entry = found->stretch.entry(0);
  fail(ErrorCode::VerifyFailed,
       "{} and {} both hold {} of '{}', with different values. If those are shards, give each its "
       "slice, as a DTensor or a Part; if pipeline stages, give each its own keys; if it differs "
       "by design, share the module or set snapshot=True. Otherwise the replicas have drifted",
       name(found->first), name(found->second),
       layout::to_string(overlap.box.value_or(entry.form().shard.selection)), entry.key());
}

}  // namespace shardwire::engine
