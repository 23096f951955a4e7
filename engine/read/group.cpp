#include "engine/read/group.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/concurrency/backoff.hpp"
#include "core/fail.hpp"

namespace shardwire::engine {
namespace {

using Numbers = std::vector<std::int64_t>;

constexpr Backoff kPolling{Seconds(50e-6), Seconds(0.02)};
/// Ranks with one timeout run out of time almost together, and should end with nothing pending.
constexpr Seconds kVoteGrace{0.5};
/// A rank that has failed loses nothing by leaving: its vote stays pending for the others.
constexpr Seconds kFailedRanksWait{5};

struct PackedVote {
  std::int64_t step;
  std::int64_t failure;
  RunVersion wanted;
  std::int64_t ready;
};
constexpr std::size_t kNumbersPerRank = sizeof(PackedVote) / sizeof(std::int64_t);

Numbers numbers_of(Group::Step step, const Vote& vote, const std::exception_ptr& failure) {
  PackedVote packed{static_cast<std::int64_t>(step), 0, vote.wanted(), vote.ready ? 1 : 0};
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (...) {
    packed.failure = static_cast<std::int64_t>(current_error().code());
  }
  const auto numbers = std::bit_cast<std::array<std::int64_t, kNumbersPerRank>>(packed);
  return {numbers.begin(), numbers.end()};
}

std::vector<PackedVote> votes_in(const Numbers& numbers) {
  if (numbers.empty() || numbers.size() % kNumbersPerRank != 0) {
    invalid("the group must return each rank's {} numbers, not {} in all", kNumbersPerRank,
            numbers.size());
  }
  std::vector<PackedVote> packed_votes(numbers.size() / kNumbersPerRank);
  std::memcpy(static_cast<void*>(packed_votes.data()), numbers.data(),
              packed_votes.size() * sizeof(PackedVote));
  return packed_votes;
}

/// If it returns none, `ended` says why.
std::optional<Numbers> await_numbers(const PendingAllGather& pending, const Deadline& deadline,
                                     std::exception_ptr& ended) {
  std::optional<Deadline> grace;
  for (Backoff backoff = kPolling; !grace || !grace->expired();) {
    if (auto numbers = pending()) return numbers;
    if (grace) {
      const InterruptScope uninterruptible([] { return false; });
      grace->sleep(backoff.next());
      continue;
    }
    ended = attempt([&] {
      deadline.sleep(backoff.next());
      deadline.check("waiting for the other ranks of the group");
    });
    if (ended) grace.emplace(kVoteGrace);
  }
  return {};
}

}  // namespace

Group::Group(const PullOptions& options) : all_gather_(options.async_group) {
  if (!options.group) return;
  all_gather_ = [&blocking = options.group](const Numbers& mine) -> PendingAllGather {
    return [all = blocking(mine)] { return all; };
  };
}

std::vector<Vote> Group::exchange(Step step, const Vote& vote, const std::exception_ptr& failure,
                                  const Deadline& deadline) const {
  if (is_alone()) {
    if (failure) std::rethrow_exception(failure);
    return {vote};
  }
  const bool partial = step == Step::End;
  const auto is_elsewhere = [&](const PackedVote& other) {
    return other.step != static_cast<std::int64_t>(step);
  };
  const Deadline limit = failure ? deadline.within(kFailedRanksWait) : deadline;

  std::vector<PackedVote> packed_votes;
  // What is left of an earlier pull fails that pull on the ranks that are still in it.
  while (packed_votes.empty() ||
         (step == Step::Start && std::ranges::any_of(packed_votes, is_elsewhere))) {
    std::exception_ptr ended;
    const auto numbers = await_numbers(all_gather_(numbers_of(step, vote, failure)), limit, ended);
    if (numbers) {
      packed_votes = votes_in(*numbers);
      continue;
    }
    if (failure) break;
    // The others will find this rank's vote in order, and must not wait for its next.
    if (step != Step::End) all_gather_(numbers_of(Step::Leaving, {}, ended));
    try {
      std::rethrow_exception(ended);
    } catch (const Error& error) {
      throw Error(error.code(), error.what(), partial);
    }
  }
  if (failure) std::rethrow_exception(failure);

  std::vector<Vote> votes;
  for (const PackedVote& packed : packed_votes) {
    if (packed.failure != 0 || is_elsewhere(packed)) {
      const auto code =
          packed.failure != 0 ? static_cast<ErrorCode>(packed.failure) : ErrorCode::Cancelled;
      throw Error(code,
                  fmt::format("rank {} of the group failed with {}; its error says why",
                              votes.size(), to_string(code)),
                  partial);
    }
    votes.push_back({packed.wanted, packed.ready != 0});
  }
  return votes;
}

void Group::abstain(ErrorCode code) const {
  const auto failure = std::make_exception_ptr(Error(code, ""));
  attempt([&] { exchange(Step::Start, {}, failure, Deadline(kFailedRanksWait)); });
}

}  // namespace shardwire::engine
