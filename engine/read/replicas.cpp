#include "engine/read/replicas.hpp"

#include <algorithm>
#include <array>
#include <deque>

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

std::int64_t size_of(const layout::Selection& selection) {
  if (selection.flat) return selection.flat->size();
  std::int64_t size = 1;
  for (const auto& runs : selection.intervals) size *= layout::count_indices(runs);
  return size;
}

std::int64_t bytes_of(const Entry& shard) {
  return size_of(shard.selection()) * static_cast<std::int64_t>(element_size(shard.type().dtype));
}

/// The first and last index in the flattened tensor of a selection that is not empty.
layout::Interval bounds_of(const layout::Selection& selection, const Shape& shape) {
  if (selection.flat) return {selection.flat->start, selection.flat->stop - 1};
  layout::Interval bounds;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    bounds = {(bounds.start * shape[dim]) + selection.intervals[dim].front().start,
              (bounds.stop * shape[dim]) + selection.intervals[dim].back().stop - 1};
  }
  return bounds;
}

}  // namespace

/// One round of questions to the owners.
class Replicas::Comparison {
 public:
  Comparison(const Replicas& replicas, std::span<const Stretch> stretches, bool exact)
      : replicas_(replicas), stretches_(stretches), exact_(exact), sums_(stretches.size()) {
    for (std::size_t number = 0; number < stretches.size(); ++number) {
      const std::vector<std::size_t>& owners = *stretches[number].owners;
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
    const Overlap& overlap = stretch.overlaps.front();
    const auto& [manifest, entry] = overlap.shards[position];
    std::deque<Question>& questions = questions_[(*stretch.owners)[position]];
    if (questions.empty() || questions.back().bytes >= kBytesPerDigestRequest)
      questions.emplace_back();
    Question& question = questions.back();
    if (exact_) question.bytes += bytes_of(*entry);

    wire::DigestPartT part{.manifest = manifest->id,
                           .entry = static_cast<std::uint64_t>(entry - manifest->entries.data())};
    if (overlap.box) {
      part.selection = flatten(exact_ ? *overlap.box : layout::thinned(*overlap.box));
    } else {
      part.entries = stretch.overlaps.size();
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
  std::set<const Entry*> seen;
  for (const Located& key : located) {
    if (key.locations.size() < 2) continue;
    std::int64_t held = 0;
    for (const ShardLocation& location : key.locations)
      held += size_of(location.entry->selection());
    if (!key.problem && held == count_elements(key.first().type().shape)) continue;
    if (seen.insert(&key.first()).second) add_key(key.locations);
  }

  const auto follows = [](const Overlap& left, const Overlap& right) {
    return !left.box && !right.box &&
           std::ranges::equal(left.shards, right.shards, [](const Shard& a, const Shard& b) {
             return a.manifest == b.manifest && a.entry + 1 == b.entry;
           });
  };
  for (auto& [owners, overlaps] : groups_) {
    std::ranges::stable_sort(overlaps, {}, [](const Overlap& overlap) -> const std::string& {
      return overlap.shards.front().entry->key;
    });
    for (auto first = overlaps.begin(); first != overlaps.end();) {
      auto last = first + 1;
      while (last != overlaps.end() && follows(last[-1], *last)) ++last;
      stretches_.push_back({&owners, {first, last}});
      first = last;
    }
  }
}

void Replicas::add_key(const std::vector<ShardLocation>& locations) {
  const Shape& shape = locations.front().entry->type().shape;
  using Locations = std::vector<const ShardLocation*>;
  // In order of the first element, so that only neighbours in the list can overlap.
  std::map<layout::Interval, std::vector<Locations>> by_bounds;
  for (const ShardLocation& location : locations) {
    const layout::Selection& selection = location.entry->selection();
    if (location.entry->form->per_rank || size_of(selection) == 0) continue;
    std::vector<Locations>& alike = by_bounds[bounds_of(selection, shape)];
    const auto same = std::ranges::find_if(
        alike, [&](const Locations& others) { return others[0]->entry->selection() == selection; });
    (same != alike.end() ? *same : alike.emplace_back()).push_back(&location);
  }

  std::vector<std::pair<layout::Interval, const ShardLocation*>> distinct;
  std::int64_t held = 0;
  for (auto& [bounds, alike] : by_bounds) {
    for (Locations& same : alike) {
      std::ranges::stable_sort(same, {}, &ShardLocation::rank);
      if (same.size() > 1) add(same, {});
      distinct.emplace_back(bounds, same.front());
      held += size_of(same.front()->entry->selection());
    }
  }
  if (held <= count_elements(shape)) return;

  for (auto left = distinct.begin(); left != distinct.end(); ++left) {
    const layout::Holding holding{&left->second->entry->selection()};
    for (auto right = left + 1; right != distinct.end() && right->first.start <= left->first.stop;
         ++right) {
      layout::tile(shape, right->second->entry->selection(), {&holding, 1},
                   [&](layout::Box box, std::span<const std::size_t> holdings) {
                     if (holdings.empty()) return;
                     add(std::array{left->second, right->second},
                         layout::select(layout::to_slice(box), shape));
                   });
    }
  }
}

void Replicas::add(std::span<const ShardLocation* const> locations,
                   std::optional<layout::Selection> box) {
  std::vector<std::size_t> owners;
  Overlap overlap{.box = std::move(box)};
  for (const ShardLocation* location : locations) {
    const auto [known, added] = owner_numbers_.try_emplace(location->source(), owners_.size());
    if (added) owners_.push_back({location->manifest->owner, location->member, location->rank});
    owners.push_back(known->second);
    manifests_.insert(location->manifest);
    overlap.shards.push_back({location->manifest.get(), location->entry});
  }
  digest_cost_ += digest_cost(bytes_of(*locations.front()->entry));
  groups_[owners].push_back(std::move(overlap));
}

void Replicas::compare(ReadContext& context, std::uint64_t version, bool exact,
                       const Deadline& deadline) const {
  if (stretches_.empty()) return;
  const auto one_by_one = [](std::span<const Stretch> stretches) {
    std::vector<Stretch> singles;
    for (const auto& [owners, overlaps] : stretches) {
      for (const Overlap& overlap : overlaps) singles.push_back({owners, {&overlap, 1}});
    }
    return singles;
  };
  const auto suspects = context.data_path.health().suspects();
  const auto differ = [&](std::span<const Stretch> stretches, bool exactly) {
    const Seconds limit = exactly && exact ? context.failover_after
                                           : std::min(context.failover_after, kFingerprintLimit);
    return Comparison(*this, stretches, exactly)
        .run(context.data_path, version, suspects, limit, deadline);
  };

  auto found = differ(stretches_, false);
  if (found) found = differ(one_by_one({&found->stretch, 1}), false).value_or(*found);
  if (!found && (exact || digest_cost_ <= kCheapDigests))
    found = differ(one_by_one(stretches_), true);
  if (!found) return;

  const auto name = [&](std::size_t position) {
    const Owner& owner = owners_[(*found->stretch.owners)[position]];
    return owner.member != MemberId::None ? fmt::format("rank {}", owner.rank)
                                          : "the volume at " + owner.address.address;
  };
  const Overlap& overlap = found->stretch.overlaps.front();
  const Entry& entry = *overlap.shards.front().entry;
  fail(ErrorCode::VerifyFailed,
       "{} and {} both hold {} of '{}', with different values. If those are shards, give each its "
       "slice, as a DTensor or a Part; if pipeline stages, give each its own keys; if it differs "
       "by design, share the module or set snapshot=True. Otherwise the replicas have drifted",
       name(found->first), name(found->second),
       layout::to_string(overlap.box.value_or(entry.selection())), entry.key);
}

}  // namespace shardwire::engine
