#pragma once

#include <algorithm>
#include <utility>

#include "shardwire/options.hpp"

namespace shardwire {

/// Pauses that double up to a limit: a short fault costs little time, and a long one few tries.
class Backoff {
 public:
  constexpr Backoff(Seconds first, Seconds longest) : next_(first), longest_(longest) {}

  Seconds next() { return std::exchange(next_, std::min(2 * next_, longest_)); }

 private:
  Seconds next_;
  Seconds longest_;
};

}  // namespace shardwire
