#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tools/checkpoint/model.hpp"

// Hugging Face's config.json, for the families whose tensors are known.
namespace shardwire::tools::job {

/// What tensor, expert and pipeline parallelism divide.
struct Architecture {
  std::int64_t layers = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t experts = 0;  ///< The routed ones of a layer.
  bool tied = false;         ///< The embedding is the head too.
};

/// Refuses another family, naming those that are known.
Architecture parse_architecture(std::string_view json);

/// Refuses any quantization but FP8 in blocks, which keeps the names and shapes of the weights.
void check_quantization(std::string_view json);

/// What `save_pretrained` would write. With a `dtype`, the model is of that type and not quantized.
Model parse_tensors(std::string_view json, std::optional<DType> dtype);

}  // namespace shardwire::tools::job
