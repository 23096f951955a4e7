#include "engine/quantize/quantized_keys.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "core/tensor/dtype.hpp"
#include "engine/records/key_names.hpp"

namespace shardwire::engine {
namespace {

constexpr std::int64_t kLargestBlock = std::int64_t{1} << 30;
// Within these, a scale is a normal number, and so flushing subnormals changes no code.
constexpr float kSmallestEps = 1e-30F;
constexpr float kLargestEps = 1e30F;

/// Whether `pattern` matches some whole steps of a key that has a dot at each end.
bool has_steps(const std::string& dotted, const std::string& pattern) {
  if (pattern.find_first_of("*?[") != std::string::npos) {
    return ::fnmatch(("*." + pattern + ".*").c_str(), dotted.c_str(), 0) == 0;
  }
  for (auto at = dotted.find(pattern, 1); at < dotted.size(); at = dotted.find(pattern, at + 1)) {
    if (dotted[at - 1] == '.' && dotted[at + pattern.size()] == '.') return true;
  }
  return false;
}

bool has_any_steps(const std::string& key, const std::vector<std::string>& patterns) {
  const std::string dotted = '.' + unwrapped(key) + '.';
  return std::ranges::any_of(patterns, [&](const auto& each) { return has_steps(dotted, each); });
}

bool can_be_quantized(DType dtype) {
  return is_floating(dtype) && element_size(dtype) > 1;
}

/// A name cannot say that a layer is linear, so this lists the others that have a matrix.
bool is_linear_weight(const std::string& key, const TensorType& type) {
  static const auto& others = *new std::vector<std::string>{"*embed*",
                                                            "wte",
                                                            "wpe",
                                                            "lm_head",
                                                            "score",
                                                            "classifier",
                                                            "v_head",
                                                            "value_head",
                                                            "gate",
                                                            "router",
                                                            "shared_expert_gate",
                                                            "lora_*"};
  const bool stacked = key.ends_with("experts.gate_up_proj") || key.ends_with("experts.down_proj");
  return can_be_quantized(type.dtype) &&
         (stacked ? type.shape.size() == 3 : type.shape.size() == 2 && key.ends_with(".weight")) &&
         !has_any_steps(key, others);
}

void check_fits_share(const std::string& key, const std::set<std::string_view>& keys,
                      const ShareOptions& options) {
  if (const std::string scales = key + std::string(kScaleSuffix); keys.contains(scales)) {
    invalid("cannot quantise '{}': the parts have '{}' already", key, scales);
  }
  if (options.dtype_overrides.contains(key)) {
    invalid("cannot quantise '{}': dtype_overrides names it too; leave it out of one", key);
  }
}

}  // namespace

void check_settings(const BlockFP8& settings) {
  const auto [rows, columns] = settings.block;
  if (rows < 1 || columns < 1 || rows > kLargestBlock / columns) {
    invalid("a block must have from 1 to 2^30 elements, not {} x {}", rows, columns);
  }
  if (!(settings.eps >= kSmallestEps) || settings.eps > kLargestEps) {
    invalid("eps must be from {} to {}, not {}", kSmallestEps, kLargestEps, settings.eps);
  }
}

bool is_chosen(const BlockFP8& settings, const std::string& key, const TensorType& type) {
  const auto matches = [&](const std::string& pattern) { return override_matches(pattern, key); };
  const bool chosen = settings.keys.empty() ? is_linear_weight(key, type)
                                            : std::ranges::any_of(settings.keys, matches);
  if (!chosen || has_any_steps(key, settings.exclude)) return false;
  if (type.shape.size() < 2 || !can_be_quantized(type.dtype)) {
    invalid(
        "cannot quantise '{}', which is {}: that takes two dims or more, and float16, bfloat16, "
        "float32 or float64; narrow the keys, or exclude it",
        key, to_string(type));
  }
  return true;
}

QuantizedKeys choose_quantized(const std::vector<Part>& parts,
                               const std::vector<std::size_t>& aliases,
                               const ShareOptions& options) {
  QuantizedKeys result{.chosen = std::vector<bool>(parts.size())};
  if (!options.quantize) {
    if (options.group) invalid("group is only for quantize");
    return result;
  }
  check_settings(*options.quantize);
  std::set<std::string_view> keys;
  for (const Part& part : parts) keys.insert(part.key);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const std::string& key = parts[i].key;
    const TensorType type{ValueKind::Tensor, parts[i].tensor.dtype,
                          parts[i].global_shape.value_or(parts[i].tensor.shape)};
    const bool chosen = is_chosen(*options.quantize, key, type);
    result.chosen[i] = chosen;
    if (chosen) check_fits_share(key, keys, options);
    if (const std::size_t alias = aliases[i]; alias != i && (chosen || result.chosen[alias])) {
      invalid(
          "cannot quantise '{}': it is tied to '{}', and a worker keeps one tensor for both; "
          "exclude it",
          chosen ? key : parts[alias].key, chosen ? parts[alias].key : key);
    }
  }
  for (const std::string& pattern : options.quantize->keys) {
    const auto matches = [&](const Part& part) { return override_matches(pattern, part.key); };
    if (!keys.contains(pattern) && std::ranges::none_of(parts, matches)) {
      result.unmatched.push_back(pattern);
    }
  }
  return result;
}

}  // namespace shardwire::engine
