#include "engine/group.hpp"

#include <bit>

#include "core/fail.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kNumbersPerRank = 5;

std::int64_t code_of(const std::exception_ptr& failure) {
  if (!failure) return 0;
  try {
    std::rethrow_exception(failure);
  } catch (...) {
    return static_cast<std::int64_t>(current_error().code());
  }
}

}  // namespace

std::vector<Vote> exchange_votes(const AllGather* group, const Vote& vote,
                                 const std::exception_ptr& failure, bool partial) {
  std::vector<std::int64_t> numbers = {
      code_of(failure), std::bit_cast<std::int64_t>(vote.completed_at),
      std::bit_cast<std::int64_t>(vote.run), std::bit_cast<std::int64_t>(vote.version),
      vote.ready ? 1 : 0};
  if (group != nullptr) numbers = (*group)(numbers);
  if (failure) std::rethrow_exception(failure);
  if (numbers.empty() || numbers.size() % kNumbersPerRank != 0) {
    invalid("the group must return each rank's {} numbers, not {} in all", kNumbersPerRank,
            numbers.size());
  }
  std::vector<Vote> votes;
  for (std::size_t at = 0; at < numbers.size(); at += kNumbersPerRank) {
    if (numbers[at] != 0) {
      const auto code = static_cast<ErrorCode>(numbers[at]);
      throw Error(code,
                  fmt::format("rank {} of the group failed with {}; its error says why",
                              votes.size(), to_string(code)),
                  partial);
    }
    votes.push_back({std::bit_cast<std::uint64_t>(numbers[at + 1]),
                     std::bit_cast<std::uint64_t>(numbers[at + 2]),
                     std::bit_cast<std::uint64_t>(numbers[at + 3]), numbers[at + 4] != 0});
  }
  return votes;
}

}  // namespace shardwire::engine
