#include "engine/memory/casts.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "core/tensor/dtype.hpp"
#include "core/text.hpp"
#include "engine/records/key_names.hpp"

namespace shardwire::engine {
namespace {

using Overrides = decltype(ShareOptions::dtype_overrides);

bool has_any(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words,
                             [&](auto word) { return text.find(word) != std::string_view::npos; });
}

std::string name_in_layer(std::string_view key) {
  return lowercase(key.substr(key.rfind('.') + 1));
}

bool is_float_code(DType dtype) {
  return element_size(dtype) == 1 && is_floating(dtype);
}

/// FP8, packed floats, bytes, or wider integers that are packed weights.
bool is_quantised(const Part& part) {
  const DType dtype = part.tensor.dtype;
  if (dtype == DType::Bool || (is_floating(dtype) && !is_float_code(dtype))) return false;
  return element_size(dtype) % 2 == 1 ||
         has_any(name_in_layer(part.key), {"weight", "packed", "codes"});
}

/// Tells scales by the names that checkpoints give them.
class Scales {
 public:
  explicit Scales(const std::vector<Part>& parts) {
    for (const Part& part : parts) {
      if (is_quantised(part)) quantised_.insert({layer_of(part.key), part.key});
      // bitsandbytes may pack a weight into any type.
      if (const std::size_t end = part.key.find(".quant_state"); end != std::string::npos) {
        const std::string_view weight = std::string_view(part.key).substr(0, end);
        quantised_.insert(weight);
        packed_.insert(weight);
      }
    }
    for (const Part& part : parts) {
      if (is_scale(part)) scaled_.insert(layer_of(part.key));
    }
  }

  [[nodiscard]] bool is_scale(const Part& part) const {
    const std::string name = name_in_layer(part.key);
    if (has_any(name, {"weight_scale", "input_scale", "scale_inv", "global_scale"})) return true;
    if (quantised_.empty()) return false;
    if (has_any(part.key, {"quantizer."})) return true;
    return name == "q_scale" || name == "k_scale" || name == "v_scale" ||
           (quantised_.contains(layer_of(part.key)) &&
            has_any(name, {"scale", "zero", "absmax", "amax", "quant", "scb", "offset"}));
  }

  /// Whether it is a float that holds codes, and has a scale.
  [[nodiscard]] bool is_scaled(const Part& part) const {
    return packed_.contains(part.key) ||
           (is_float_code(part.tensor.dtype) &&
            (scaled_.contains(layer_of(part.key)) || scaled_.contains(part.key)));
  }

 private:
  std::set<std::string_view> quantised_;  ///< Keys, and their layers.
  std::set<std::string_view> scaled_;
  std::set<std::string_view> packed_;
};

/// A key beats a pattern, and a longer pattern a shorter one. Takes all that match out of `unused`.
const Overrides::value_type* best_override(const std::string& key, const Overrides& overrides,
                                           std::set<std::string>& unused) {
  const Overrides::value_type* best = nullptr;
  const auto weight = [&](const auto& rule) {
    return std::pair(rule.first == key, rule.first.size());
  };
  for (const auto& rule : overrides) {
    if (!override_matches(rule.first, key)) continue;
    unused.erase(rule.first);
    if (best == nullptr || weight(rule) > weight(*best)) best = &rule;
  }
  return best;
}

void check_cast_target(std::optional<DType> dtype) {
  if (dtype && !is_floating(*dtype)) {
    invalid(
        "tensors can be cast only to float16, bfloat16, float32, float64, float8_e4m3fn or "
        "float8_e5m2, not to {}",
        to_string(*dtype));
  }
}

}  // namespace

void refuse_unmatched(const std::string& pattern, const std::vector<std::string>& keys) {
  invalid("'{}' in dtype_overrides matches no key; correct it or leave it out{}", pattern,
          describe_nearest(pattern, keys));
}

Casts choose_casts(const std::vector<Part>& parts, const ShareOptions& options) {
  Casts casts;
  for (const Part& part : parts) casts.dtypes.push_back(part.tensor.dtype);
  if (!options.dtype && options.dtype_overrides.empty()) return casts;

  check_cast_target(options.dtype);
  std::set<std::string> unused;
  for (const auto& [pattern, dtype] : options.dtype_overrides) {
    check_cast_target(dtype);
    unused.insert(pattern);
  }
  const Scales scales(parts);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const Part& part = parts[i];
    const DType own = part.tensor.dtype;
    const auto* rule = best_override(part.key, options.dtype_overrides, unused);
    const DType asked = (rule != nullptr ? rule->second : options.dtype).value_or(own);
    if (!is_floating(own) || asked == own) continue;
    const bool named = rule != nullptr && rule->first == part.key;
    if (scales.is_scale(part) || scales.is_scaled(part)) {
      if (!named) continue;
      invalid(
          "cannot cast '{}' to {}: quantised tensors and their scales only make sense "
          "together; dequantise it first, or leave it out of dtype_overrides",
          part.key, to_string(asked));
    }
    // Its scale may have a name that is not known here, so only the caller can say that it has
    // none.
    if (named || !is_float_code(own)) casts.dtypes[i] = asked;
  }

  casts.unmatched.assign(unused.begin(), unused.end());
  if (options.world_size == 1 && !unused.empty()) {
    std::vector<std::string> keys(parts.size());
    std::ranges::transform(parts, keys.begin(), &Part::key);
    refuse_unmatched(casts.unmatched.front(), keys);
  }
  return casts;
}

}  // namespace shardwire::engine
