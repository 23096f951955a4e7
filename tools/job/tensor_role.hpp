#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tools/checkpoint/model.hpp"

// What a tensor is to a parallel layout, going by Hugging Face's names. The rules follow the usual
// tensor-parallel layout of attention, MLPs, experts and the vocabulary.
namespace shardwire::tools::job {

/// How tensor parallelism divides a tensor.
struct Split {
  enum class By : std::uint8_t {
    Nothing,
    Indices,
    Heads,
    KvHeads,
    Halves,  ///< By indices, in the gate projection and in the up projection that follows it.
  };

  By by = By::Nothing;
  std::size_t dim = 0;

  auto operator<=>(const Split&) const = default;
};

enum class Experts : std::uint8_t { None, One, Stack };

struct TensorRole {
  Split split;
  Experts experts = Experts::None;  ///< The routed experts that it holds.
  std::int64_t expert = 0;          ///< Which, if it is one.
  std::optional<std::int64_t> layer;
  bool is_embedding = false;
};

TensorRole role_of(const TensorSpec& tensor);

/// The model as Transformers 5 has it in memory, with a layer's experts stacked in
/// `experts.gate_up_proj` and `experts.down_proj`.
Model stack_experts(Model model);

}  // namespace shardwire::tools::job
