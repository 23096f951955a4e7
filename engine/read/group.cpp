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

struct Ballot {
  std::int64_t step;
  std::int64_t failure;
  std::uint64_t completed_at;
  RunId run;
  std::uint64_t version;
  std::int64_t ready;
};
constexpr std::size_t kNumbersPerRank = sizeof(Ballot) / sizeof(std::int64_t);

Numbers numbers_of(Group::Step step, const Vote& vote, const std::exception_ptr& failure) {
  Ballot ballot{static_cast<std::int64_t>(step),
                0,
                vote.completed_at,
                vote.run,
                vote.version,
                vote.ready ? 1 : 0};
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (...) {
    ballot.failure = static_cast<std::int64_t>(current_error().code());
  }
  const auto numbers = std::bit_cast<std::array<std::int64_t, kNumbersPerRank>>(ballot);
  return {numbers.begin(), numbers.end()};
}

std::vector<Ballot> ballots_in(const Numbers& numbers) {
  if (numbers.empty() || numbers.size() % kNumbersPerRank != 0) {
    invalid("the group must return each rank's {} numbers, not {} in all", kNumbersPerRank,
            numbers.size());
  }
  std::vector<Ballot> ballots(numbers.size() / kNumbersPerRank);
  std::memcpy(ballots.data(), numbers.data(), ballots.size() * sizeof(Ballot));
  return ballots;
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
  const auto is_elsewhere = [&](const Ballot& other) {
    return other.step != static_cast<std::int64_t>(step);
  };
  const Deadline limit = failure ? deadline.within(kFailedRanksWait) : deadline;

  std::vector<Ballot> ballots;
  // What is left of an earlier pull fails that pull on the ranks that are still in it.
  while (ballots.empty() || (step == Step::Start && std::ranges::any_of(ballots, is_elsewhere))) {
    std::exception_ptr ended;
    const auto numbers = await_numbers(all_gather_(numbers_of(step, vote, failure)), limit, ended);
    if (numbers) {
      ballots = ballots_in(*numbers);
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
  for (const Ballot& ballot : ballots) {
    if (ballot.failure != 0 || is_elsewhere(ballot)) {
      const auto code =
          ballot.failure != 0 ? static_cast<ErrorCode>(ballot.failure) : ErrorCode::Cancelled;
      throw Error(code,
                  fmt::format("rank {} of the group failed with {}; its error says why",
                              votes.size(), to_string(code)),
                  partial);
    }
    votes.push_back({ballot.completed_at, ballot.run, ballot.version, ballot.ready != 0});
  }
  return votes;
}

void Group::abstain(ErrorCode code) const {
  const auto failure = std::make_exception_ptr(Error(code, ""));
  attempt([&] { exchange(Step::Start, {}, failure, Deadline(kFailedRanksWait)); });
}

}  // namespace shardwire::engine
