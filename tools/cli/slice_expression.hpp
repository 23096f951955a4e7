#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwire/slice.hpp"

namespace shardwire::tools {

/// What stands between NumPy's brackets, such as "10:20, :", "-1" or "..., :8", without steps.
class SliceExpression {
 public:
  struct Resolved {
    Slice box;
    Shape result_shape;  ///< The box's, less the dims that a plain index picks from.
  };

  static SliceExpression parse(std::string_view text);
  /// Unlike NumPy, refuses a bound that is out of range rather than clipping it.
  [[nodiscard]] Resolved resolve(const Shape& global_shape) const;

 private:
  struct Term {
    std::optional<std::int64_t> start;
    std::optional<std::int64_t> stop;
    bool is_index = false;
  };

  static Term parse_term(std::string_view text);

  std::string text_;
  std::vector<Term> terms_;
  std::optional<std::size_t> ellipsis_;  ///< The number of terms before it.
};

}  // namespace shardwire::tools
