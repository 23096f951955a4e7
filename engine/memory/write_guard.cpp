#include "engine/memory/write_guard.hpp"

#include <algorithm>
#include <deque>
#include <numeric>
#include <unordered_map>

#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire::engine {
namespace {

template <class Word>
Word load_word(const Word* word) {
  return word != nullptr ? __atomic_load_n(word, __ATOMIC_RELAXED) : Word{};
}

std::array<std::uint32_t, 2> counts_of(const Tracking& tracking) {
  return {load_word(tracking.storage_writes), load_word(tracking.tensor_writes)};
}

}  // namespace

TrackedParts::TrackedParts(std::span<const InPlace> parts) {
  // Tied weights count once.
  std::unordered_map<const void*, std::pair<const void* const*, std::int64_t>> views;
  for (const auto& [entry, part] : parts) {
    if (part->num_elements() == 0) continue;
    counts_all_writes = counts_all_writes && part->tracking.storage_writes != nullptr;
    if (part->tracking.storage == nullptr) continue;
    words.push_back({entry, part->tracking});
    owners.push_back(part->owner);
    views[part->data] = {part->tracking.storage, part->num_bytes()};
  }
  std::unordered_map<const void* const*, std::int64_t> filled;
  for (const auto& [data, view] : views) filled[view.first] += view.second;
  for (Words& part : words) {
    part.fills_storage = filled[part.tracking.storage] >= part.tracking.storage_bytes;
  }
  std::ranges::sort(words, {}, &Words::entry);
}

WriteGuard::WriteGuard(Subject subject)
    : subject_(std::move(subject)),
      fingerprints_(
          std::make_shared<std::vector<std::uint64_t>>(subject_.digests->manifest().size())) {}

std::span<const TrackedParts::Words> WriteGuard::words_of(std::size_t first,
                                                          std::size_t end) const {
  if (!subject_.in_place) return {};
  const auto& all = subject_.in_place->words;
  return {std::ranges::lower_bound(all, first, {}, &TrackedParts::Words::entry),
          std::ranges::lower_bound(all, end, {}, &TrackedParts::Words::entry)};
}

void WriteGuard::record(std::size_t end) {
  const std::lock_guard lock(mutex_);
  end = std::min(end, fingerprints_->size());
  if (end <= recorded_) return;
  for (const auto& part : words_of(recorded_, end)) counts_.push_back(counts_of(part.tracking));
  subject_.sampler->measure(recorded_,
                            std::span(*fingerprints_).subspan(recorded_, end - recorded_));
  if (subject_.exact) subject_.digests->record_all(recorded_, end);
  recorded_ = end;
}

std::shared_ptr<const std::vector<std::uint64_t>> WriteGuard::fingerprints() {
  record();
  return fingerprints_;
}

std::optional<std::string> WriteGuard::find_change(std::size_t first, std::size_t end) const {
  const auto blame = [&](std::size_t entry, std::string_view what) {
    return fmt::format("'{}' was {}", subject_.digests->manifest().key(entry), what);
  };
  // First, so that memory which has been freed is not touched.
  if (subject_.sampler->is_stale()) return "GPU memory was freed";
  for (const TrackedParts::Words& part : words_of(first, end)) {
    if (part.tracking.has_moved()) return blame(part.entry, "freed or moved");
    if (subject_.exact || subject_.scope == Scope::Storage) continue;
    const Counts now = counts_of(part.tracking);
    const Counts& then = counts_[&part - subject_.in_place->words.data()];
    if (((part.fills_storage || subject_.scope == Scope::AnyWrite) && now[0] != then[0]) ||
        now[1] != then[1]) {
      return blame(part.entry, "changed in place");
    }
  }

  if (subject_.scope == Scope::Storage) return {};
  std::optional<std::size_t> changed;
  if (subject_.exact) {
    changed = subject_.digests->find_change(first, end);
  } else {
    std::vector<std::uint64_t> now(end - first);
    subject_.sampler->measure(first, now);
    const auto odd = std::ranges::mismatch(now, std::span(*fingerprints_).subspan(first)).in1;
    if (odd != now.end()) changed = first + (odd - now.begin());
  }
  return changed ? std::optional(blame(*changed, "changed in place")) : std::nullopt;
}

void WriteGuard::check(std::size_t first, std::size_t end) {
  if (!can_change()) return;
  const auto asked_at = Clock::now();
  const std::lock_guard lock(mutex_);
  end = std::min(end, recorded_);
  // Readers that queue here share the first pass that begins after they have come.
  if (!change_ && first < end && all_checked_at_ <= asked_at) {
    const auto now = Clock::now();
    change_ = find_change(first, end);
    if (first == 0 && end == fingerprints_->size()) all_checked_at_ = now;
    if (change_)
      log(LogLevel::Warning, fmt::format("{} {}", *change_, subject_.consequence.what()));
  }
  if (change_) fail(subject_.consequence.code(), "{} {}", *change_, subject_.consequence.what());
}

bool WriteGuard::is_provably_unchanged() {
  if (!can_change()) return true;
  const std::lock_guard lock(mutex_);
  if (change_ || find_change(0, recorded_)) return false;
  if (subject_.exact) return true;
  if (subject_.digests->has_all()) return !subject_.digests->find_change();
  const auto counts_now = [](const auto& part) { return counts_of(part.tracking); };
  return subject_.in_place->counts_all_writes &&
         std::ranges::equal(subject_.in_place->words, counts_, {}, counts_now);
}

namespace {

/// What a request asks of one guard's digests. A GPU takes them together.
struct DigestedParts {
  std::deque<layout::Selection> selections;
  std::vector<PublicationDigests::EntryPart> parts;
  std::vector<std::size_t> places;  ///< In the reply.
  bool checks = true;

  std::vector<std::uint64_t> measure(WriteGuard& guard, bool exact) const {
    for (auto next = parts.begin(); checks && next != parts.end();) {
      const std::size_t first = next->entry;
      std::size_t end = first;
      for (; next != parts.end() && next->entry >= first && next->entry <= end; ++next) {
        end = std::max(end, next->entry + 1);
      }
      guard.check(first, end);
    }
    return exact ? guard.digests().part_digests(parts, {}) : guard.digests().measure_parts(parts);
  }
};

}  // namespace

wire::DigestsT answer(const wire::FingerprintRequestT& request, const KnownFingerprints& known) {
  wire::DigestsT reply;
  std::map<WriteGuard*, DigestedParts> digested;
  for (const auto& part : request.parts) {
    const auto& [guard, kept, copies_only] = known.at(part->manifest);
    const bool sampled = part->entries > 0 && !request.exact;
    if (guard == nullptr && !(sampled && kept)) fail(ErrorCode::VersionRevoked, "it has moved on");
    if (sampled) {
      const auto all = guard != nullptr ? guard->fingerprints() : kept;
      if (part->entry > all->size() || part->entries > all->size() - part->entry) {
        invalid("a manifest has no entry {}", part->entry);
      }
      const auto some = std::span(*all).subspan(part->entry, part->entries);
      reply.sums.push_back(std::reduce(some.begin(), some.end()));
      continue;
    }
    const Manifest& manifest = guard->digests().manifest();
    if (part->entry >= manifest.size()) invalid("a manifest has no entry {}", part->entry);
    if (copies_only && !manifest.form(part->entry).outlasts_retract) {
      fail(ErrorCode::VersionRevoked, "it has moved on");
    }
    DigestedParts& asked = digested[guard];
    asked.checks = !copies_only;
    asked.parts.push_back({part->entry});
    if (part->entries == 0) {
      asked.parts.back().part = &asked.selections.emplace_back(unflatten(part->selection, false));
    }
    asked.places.push_back(reply.sums.size());
    reply.sums.emplace_back();
  }
  for (const auto& [guard, asked] : digested) {
    const std::vector<std::uint64_t> sums = asked.measure(*guard, request.exact);
    for (std::size_t i = 0; i < sums.size(); ++i) reply.sums[asked.places[i]] = sums[i];
  }
  return reply;
}

}  // namespace shardwire::engine
