#include "tools/job/tensor_role.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"

namespace shardwire::tools::job {
namespace {

using By = Split::By;
using Words = std::vector<std::string_view>;

constexpr std::array<std::pair<std::string_view, Split>, 14> kSplits = {{
    {"embed_tokens", {By::Indices, 0}},
    {"lm_head", {By::Indices, 0}},
    {"q_proj", {By::Heads, 0}},
    {"k_proj", {By::KvHeads, 0}},
    {"v_proj", {By::KvHeads, 0}},
    {"o_proj", {By::Heads, 1}},
    {"q_b_proj", {By::Heads, 0}},
    {"kv_b_proj", {By::Heads, 0}},
    {"gate_proj", {By::Indices, 0}},
    {"up_proj", {By::Indices, 0}},
    {"down_proj", {By::Indices, 1}},
    {"w1", {By::Indices, 0}},
    {"w3", {By::Indices, 0}},
    {"w2", {By::Indices, 1}},
}};

Split split_of(std::string_view module, std::string_view kind) {
  if (module == "experts" && kind == "gate_up_proj") return {By::Halves, 1};
  if (module == "experts" && kind == "down_proj") return {By::Indices, 2};
  for (const auto& [name, split] : kSplits) {
    if (name == module && (kind == "weight" || kind == "bias")) return split;
  }
  return {};
}

/// The 3 of "layers.3".
std::optional<std::int64_t> number_after(const Words& words, std::string_view word) {
  const auto found = std::ranges::find(words, word);
  if (words.end() - found < 2) return std::nullopt;
  return to_number<std::uint32_t>(found[1]);
}

/// The stack that takes a tensor such as "model.layers.0.mlp.experts.5.up_proj.weight".
std::string stack_name(const std::string& name) {
  const Words words = split(name, ".");
  const std::string_view module = words[words.size() - 2];
  const std::string_view kind = words.back();
  if (!kind.starts_with("weight")) invalid("cannot stack '{}', which is not a weight", name);
  return fmt::format("{}experts.{}{}", name.substr(0, name.rfind("experts.")),
                     module == "down_proj" || module == "w2" ? "down_proj" : "gate_up_proj",
                     kind.substr(std::string_view("weight").size()));
}

}  // namespace

TensorRole role_of(const TensorSpec& tensor) {
  const Words words = split(tensor.name, ".");
  if (words.size() < 2) return {};
  const std::string_view module = words[words.size() - 2];
  TensorRole role{.split = split_of(module, words.back()),
                  .layer = number_after(words, "layers"),
                  .is_embedding = module == "embed_tokens"};
  // Such as the bias of a projection that is split by columns.
  if (role.split.dim >= tensor.shape.size()) role.split = {};
  if (const auto expert = number_after(words, "experts")) {
    role.experts = Experts::One;
    role.expert = *expert;
  } else if (module == "experts" && tensor.shape.size() > 1) {
    role.experts = Experts::Stack;
  }
  return role;
}

Model stack_experts(Model model) {
  Model stacked;
  std::map<std::string, std::size_t> positions;
  for (TensorSpec& tensor : model) {
    constexpr std::string_view kMixtralBlock = ".block_sparse_moe.";
    if (const std::size_t at = tensor.name.find(kMixtralBlock); at != std::string::npos) {
      tensor.name.replace(at, kMixtralBlock.size(), ".mlp.");
    }
    const TensorRole role = role_of(tensor);
    if (role.experts != Experts::One) {
      stacked.push_back(std::move(tensor));
      continue;
    }
    if (tensor.shape.size() != 2) invalid("cannot stack '{}', which is not a matrix", tensor.name);
    const auto [position, added] = positions.try_emplace(stack_name(tensor.name), stacked.size());
    if (added) stacked.push_back({position->first, tensor.dtype, {0, 0, tensor.shape[1]}});
    Shape& shape = stacked[position->second].shape;
    shape[0] = std::max(shape[0], role.expert + 1);
    if (role.expert == 0) shape[1] = checked_add(shape[1], tensor.shape[0]);
  }
  return stacked;
}

}  // namespace shardwire::tools::job
