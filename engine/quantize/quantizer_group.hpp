#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <vector>

#include "shardwire/volume.hpp"

namespace shardwire::engine {

/// The ranks that exchange block maxima. With no collective, this rank alone.
class QuantizerGroup {
 public:
  using Numbers = std::vector<std::int32_t>;

  explicit QuantizerGroup(const ShareOptions& options);

  [[nodiscard]] std::size_t rank() const { return rank_; }
  [[nodiscard]] std::size_t world_size() const { return world_size_; }

  /// Replaces each of `numbers` by the largest over the ranks. If any rank brings a failure, all
  /// throw: that rank its own, and the others its text.
  void reduce(Numbers& numbers, const std::exception_ptr& failure = nullptr) const;
  /// The same with no numbers.
  void confirm(const std::exception_ptr& failure) const;

 private:
  AllReduceMax all_reduce_;
  std::size_t rank_;
  std::size_t world_size_;
};

}  // namespace shardwire::engine
