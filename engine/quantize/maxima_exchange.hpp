#pragma once

#include <exception>
#include <memory>
#include <span>

#include "engine/quantize/agreement.hpp"

namespace shardwire::engine {

/// Gives all pieces of a block one maximum, whichever ranks hold them.
///
/// All calls are collective. A rank that has failed makes its call all the same, with the failure
/// in place of its shards, and then all ranks throw.
class MaximaExchange {
 public:
  using Shards = std::shared_ptr<const QuantizedShards>;

  explicit MaximaExchange(const ShareOptions& options);

  /// Comes first.
  void agree(const Shards& shards, const std::exception_ptr& failure);
  /// Only tells the ranks of a failure.
  void confirm(const std::exception_ptr& failure) const { group_.confirm(failure); }
  /// For each version. It takes one all-reduce, or none if no block straddles ranks.
  void combine(const Shards& shards, std::span<fp8::Magnitude> maxima,
               const std::exception_ptr& failure);

 private:
  void adopt_without_group(const Shards& shards);
  [[nodiscard]] QuantizerGroup::Numbers gather(std::span<const fp8::Magnitude> maxima) const;

  QuantizerGroup group_;
  BlockFP8 settings_;
  Shards shards_;  ///< Those that `agreement_` is for.
  Agreement agreement_;
};

}  // namespace shardwire::engine
