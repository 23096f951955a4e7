#pragma once

#include <cstdint>
#include <vector>

namespace shardwire::layout {

/// Any of 0, step, 2 * step, ..., most * step. Neither number is negative.
struct Term {
  std::int64_t step = 0;
  std::int64_t most = 0;
};

/// Whether one value of each term can be picked so that they add up to `target`. Throws
/// LimitExceeded rather than search for long.
bool can_sum_to(std::vector<Term> terms, std::int64_t target);

}  // namespace shardwire::layout
