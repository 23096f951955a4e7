#pragma once

#include <array>
#include <barrier>
#include <vector>

#include "shardwire/client.hpp"

namespace shardwire::test {

/// An all-gather between two threads.
class Pair {
 public:
  AllGather rank(int index) {
    return [this, index](const std::vector<std::int64_t>& numbers) {
      slots_.at(index) = numbers;
      barrier_.arrive_and_wait();
      std::vector<std::int64_t> all = slots_[0];
      all.insert(all.end(), slots_[1].begin(), slots_[1].end());
      barrier_.arrive_and_wait();
      return all;
    };
  }

 private:
  std::array<std::vector<std::int64_t>, 2> slots_;
  std::barrier<> barrier_{2};
};

}  // namespace shardwire::test
