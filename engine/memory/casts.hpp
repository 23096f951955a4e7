#pragma once

#include <string>
#include <vector>

#include "shardwire/volume.hpp"

namespace shardwire::engine {

struct Casts {
  std::vector<DType> dtypes;  ///< In which each part is published.
  /// The `dtype_overrides` that match none of the parts. They may be meant for another rank.
  std::vector<std::string> unmatched;
};

/// Applies `dtype` and `dtype_overrides`. Quantised tensors and their scales keep their types,
/// since neither means anything without the other.
Casts choose_casts(const std::vector<Part>& parts, const ShareOptions& options);

[[noreturn]] void refuse_unmatched(const std::string& pattern,
                                   const std::vector<std::string>& keys);

}  // namespace shardwire::engine
