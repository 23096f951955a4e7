#include "tools/cli/slice_expression.hpp"

#include "core/fail.hpp"
#include "core/parsing.hpp"

namespace shardwire::tools {

SliceExpression::Term SliceExpression::parse_term(std::string_view text) {
  const std::vector<std::string_view> fields = split(text, ":");
  const auto bound = [&](std::size_t field) -> std::optional<std::int64_t> {
    if (field >= fields.size() || fields[field].empty()) return std::nullopt;
    const auto number = to_number<std::int64_t>(fields[field]);
    if (!number) invalid("'{}' is not a 64-bit whole number", fields[field]);
    return number;
  };
  if (text.empty() || fields.size() > 3) {
    invalid("expected START:STOP, an index or '...' between commas, not '{}'", text);
  }
  const Term term{.start = bound(0), .stop = bound(1), .is_index = fields.size() == 1};
  if (bound(2).value_or(1) != 1) invalid("'{}' has a step, and only a step of 1 is possible", text);
  return term;
}

SliceExpression SliceExpression::parse(std::string_view text) {
  SliceExpression expression;
  expression.text_ = unbracket(text);
  for (const std::string_view term : split(expression.text_, ",")) {
    if (term != "...") {
      expression.terms_.push_back(parse_term(term));
    } else if (expression.ellipsis_) {
      invalid("'{}' has more than one '...'", text);
    } else {
      expression.ellipsis_ = expression.terms_.size();
    }
  }
  return expression;
}

SliceExpression::Resolved SliceExpression::resolve(const Shape& global_shape) const {
  if (terms_.size() > global_shape.size()) {
    invalid("the slice [{}] has {} dims, but the shape {} has {}", text_, terms_.size(),
            format_shape(global_shape), global_shape.size());
  }
  std::vector<Term> terms = terms_;
  terms.insert(terms.begin() + ellipsis_.value_or(terms.size()), global_shape.size() - terms.size(),
               Term{});

  Resolved resolved;
  for (std::size_t dim = 0; dim < terms.size(); ++dim) {
    const Term& term = terms[dim];
    const std::int64_t size = global_shape[dim];
    const auto position = [&](std::int64_t bound) {
      if (bound < -size || bound > (term.is_index ? size - 1 : size)) {
        invalid("the slice [{}] is out of range for the shape {}: {} is outside dim {}", text_,
                format_shape(global_shape), bound, dim);
      }
      return bound < 0 ? bound + size : bound;
    };
    const std::int64_t start = position(term.start.value_or(0));
    const std::int64_t stop = term.is_index ? start + 1 : position(term.stop.value_or(size));
    if (stop < start) {
      invalid("the slice [{}] ends before it starts in dim {} of the shape {}", text_, dim,
              format_shape(global_shape));
    }
    resolved.box.offsets.push_back(start);
    resolved.box.shape.push_back(stop - start);
    if (!term.is_index) resolved.result_shape.push_back(stop - start);
  }
  return resolved;
}

}  // namespace shardwire::tools
