#include "tools/job/model_config.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <boost/json/value.hpp>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "tools/checkpoint/safetensors.hpp"

namespace shardwire::tools::job {
namespace {

namespace json = boost::json;

constexpr std::int64_t kMostLayers = 4096;
/// Of all layers together.
constexpr std::int64_t kMostExperts = 1 << 18;

enum class Family { Llama, Mistral, Mixtral, Qwen2, Qwen2Moe, Qwen3, Qwen3Moe, DeepseekV3 };

constexpr std::array<std::pair<std::string_view, Family>, 9> kFamilies = {{
    {"llama", Family::Llama},
    {"mistral", Family::Mistral},
    {"mixtral", Family::Mixtral},
    {"qwen2", Family::Qwen2},
    {"qwen2_moe", Family::Qwen2Moe},
    {"qwen3", Family::Qwen3},
    {"qwen3_moe", Family::Qwen3Moe},
    {"deepseek_v3", Family::DeepseekV3},
    {"kimi_k2", Family::DeepseekV3},
}};

/// A JSON object whose null fields count as absent.
class Settings {
 public:
  explicit Settings(json::object fields) : fields_(std::move(fields)) {}

  [[nodiscard]] bool has(std::string_view name) const {
    return fields_.contains(name) && !fields_.at(name).is_null();
  }
  [[nodiscard]] bool is_null(std::string_view name) const {
    return fields_.contains(name) && !has(name);
  }

  [[nodiscard]] std::int64_t count(std::string_view name) const {
    return to_number(at(name), name, 0);
  }
  [[nodiscard]] std::int64_t size(std::string_view name) const {
    return to_number(at(name), name, 1);
  }
  [[nodiscard]] std::int64_t size_or(std::string_view name, std::int64_t absent) const {
    return has(name) ? size(name) : absent;
  }
  [[nodiscard]] bool flag(std::string_view name, bool absent = false) const {
    if (!has(name)) return absent;
    if (!at(name).is_bool()) invalid("its \"{}\" is not true or false", name);
    return at(name).get_bool();
  }
  [[nodiscard]] std::string text(std::string_view name) const { return to_text(at(name), name); }
  [[nodiscard]] Settings section(std::string_view name) const {
    if (!at(name).is_object()) invalid("its \"{}\" is not an object", name);
    return Settings(at(name).get_object());
  }

  /// Lists are empty if absent.
  [[nodiscard]] Shape numbers(std::string_view name, std::int64_t least) const {
    Shape numbers;
    for (const json::value& item : list(name)) numbers.push_back(to_number(item, name, least));
    return numbers;
  }
  [[nodiscard]] std::set<std::string> texts(std::string_view name) const {
    std::set<std::string> texts;
    for (const json::value& item : list(name)) texts.insert(to_text(item, name));
    return texts;
  }

 private:
  static std::int64_t to_number(const json::value& value, std::string_view name,
                                std::int64_t least) {
    // So that no product of two sizes overflows.
    constexpr std::int64_t kMost = 1 << 30;
    if (!value.is_int64() || value.get_int64() < least || value.get_int64() > kMost) {
      invalid("its \"{}\" takes whole numbers from {} to {}", name, least, kMost);
    }
    return value.get_int64();
  }
  static std::string to_text(const json::value& value, std::string_view name) {
    if (!value.is_string()) invalid("its \"{}\" takes text", name);
    return std::string(value.get_string());
  }
  [[nodiscard]] const json::value& at(std::string_view name) const {
    if (!has(name)) invalid("it has no \"{}\"", name);
    return fields_.at(name);
  }
  [[nodiscard]] json::array list(std::string_view name) const {
    if (!has(name)) return {};
    if (!at(name).is_array()) invalid("its \"{}\" is not a list", name);
    return at(name).get_array();
  }

  json::object fields_;
};

Family family_of(const Settings& config) {
  const std::string type = config.text("model_type");
  std::vector<std::string> known;
  for (const auto& [name, family] : kFamilies) {
    if (name == type) return family;
    known.emplace_back(name);
  }
  fail(ErrorCode::Unsupported, "the model_type '{}' is not among those known: {}", type,
       join(known, ", "));
}

std::int64_t count_experts(const Settings& config, Family family) {
  if (family == Family::DeepseekV3) return config.size("n_routed_experts");
  if (family == Family::Mixtral) return config.size("num_local_experts");
  if (family != Family::Qwen2Moe && family != Family::Qwen3Moe) return 0;
  return config.count(config.has("num_local_experts") ? "num_local_experts" : "num_experts");
}

Architecture architecture_of(const Settings& config, Family family) {
  Architecture model{.layers = config.size("num_hidden_layers"),
                     .heads = config.size("num_attention_heads"),
                     .experts = count_experts(config, family),
                     .tied = config.flag("tie_word_embeddings")};
  if (model.layers > kMostLayers || model.layers * model.experts > kMostExperts) {
    fail(ErrorCode::LimitExceeded, "a model may have at most {} layers, with {} experts in all",
         kMostLayers, kMostExperts);
  }
  // Where the field is absent, only Llama has a KV head for each head. Latent attention always has.
  constexpr std::string_view kField = "num_key_value_heads";
  const bool ungrouped = family == Family::DeepseekV3 || config.is_null(kField) ||
                         (family == Family::Llama && !config.has(kField));
  model.kv_heads = ungrouped ? model.heads : config.size(kField);
  if (model.heads % model.kv_heads != 0) {
    invalid("its {} heads do not form {} equal groups", model.heads, model.kv_heads);
  }
  return model;
}

/// FP8 weights, with a scale for each block.
struct Quantization {
  Shape block;
  std::set<std::string> exempt;

  /// An exempt name is that of a module around `module`, or the end of its own.
  [[nodiscard]] bool covers(const std::string& module) const {
    for (std::size_t dot = module.find('.'); dot != std::string::npos;
         dot = module.find('.', dot + 1)) {
      if (exempt.contains(module.substr(0, dot)) || exempt.contains(module.substr(dot + 1))) {
        return false;
      }
    }
    return !exempt.contains(module);
  }
};

std::optional<Quantization> quantization_of(const Settings& config) {
  if (!config.has("quantization_config")) return std::nullopt;
  const Settings settings = config.section("quantization_config");
  const std::string method = settings.text("quant_method");
  if (method == "fp8") {
    Quantization fp8{settings.numbers("weight_block_size", 1),
                     settings.texts("modules_to_not_convert")};
    const bool dynamic =
        !settings.has("activation_scheme") || settings.text("activation_scheme") == "dynamic";
    if (fp8.block.size() == 2 && dynamic) return fp8;
  }
  fail(ErrorCode::Unsupported,
       "it is quantized by '{}', and only fp8 in blocks with dynamic activations is known; name "
       "the config and a --dtype to plan the model unquantized",
       method);
}

DType dtype_of(const Settings& config) {
  for (const char* name : {"dtype", "torch_dtype"}) {
    if (config.has(name)) return parse_dtype(config.text(name));
  }
  invalid(R"(it has no "dtype" or "torch_dtype"; give --dtype)");
}

class TensorLister {
 public:
  TensorLister(const Settings& config, std::optional<DType> dtype)
      : config_(config),
        family_(family_of(config)),
        model_(architecture_of(config, family_)),
        hidden_(config.size("hidden_size")),
        dtype_(dtype ? *dtype : dtype_of(config)),
        fp8_(dtype ? std::nullopt : quantization_of(config)) {
    for (const std::string& name : config.texts("architectures")) {
      if (name.ends_with("ForCausalLM")) continue;
      fail(ErrorCode::Unsupported, "it is a {}, and only causal language models are known", name);
    }
    if (config.size_or("moe_layer_freq", 1) != 1) {
      fail(ErrorCode::Unsupported, "only a \"moe_layer_freq\" of 1 is known");
    }
    for (const std::int64_t layer : config.numbers("mlp_only_layers", 0)) dense_.insert(layer);
  }

  Model list() && {
    const std::int64_t vocabulary = config_.size("vocab_size");
    add("model.embed_tokens.weight", {vocabulary, hidden_});
    for (std::int64_t layer = 0; layer < model_.layers; ++layer) {
      const std::string prefix = fmt::format("model.layers.{}.", layer);
      if (family_ == Family::DeepseekV3) {
        add_latent_attention(prefix + "self_attn.");
      } else {
        add_attention(prefix + "self_attn.");
      }
      if (has_experts(layer)) {
        add_experts(prefix + (family_ == Family::Mixtral ? "block_sparse_moe." : "mlp."));
      } else {
        add_mlp(prefix + "mlp.", config_.size("intermediate_size"));
      }
      add(prefix + "input_layernorm.weight", {hidden_});
      add(prefix + "post_attention_layernorm.weight", {hidden_});
    }
    add("model.norm.weight", {hidden_});
    if (!model_.tied) add("lm_head.weight", {vocabulary, hidden_});
    return std::move(tensors_);
  }

 private:
  void add(std::string name, Shape shape, std::optional<DType> dtype = {}) {
    tensors_.push_back({std::move(name), dtype.value_or(dtype_), std::move(shape)});
  }

  void add_linear(const std::string& module, std::int64_t outputs, std::int64_t inputs,
                  bool bias = false) {
    if (fp8_ && fp8_->covers(module)) {
      add(module + ".weight", {outputs, inputs}, DType::Float8E4M3);
      add(module + ".weight_scale_inv",
          {divide_up(outputs, fp8_->block[0]), divide_up(inputs, fp8_->block[1])}, DType::Float32);
    } else {
      add(module + ".weight", {outputs, inputs});
    }
    if (bias) add(module + ".bias", {outputs});
  }

  void add_attention(const std::string& prefix) {
    const bool qwen3 = family_ == Family::Qwen3 || family_ == Family::Qwen3Moe;
    const bool bias = (qwen3 || family_ == Family::Llama) && config_.flag("attention_bias");
    const bool qkv_bias = bias || family_ == Family::Qwen2 ||
                          (family_ == Family::Qwen2Moe && config_.flag("qkv_bias", true));
    const std::int64_t head =
        config_.size_or("head_dim", family_ == Family::Qwen3 ? 128 : hidden_ / model_.heads);
    add_linear(prefix + "q_proj", model_.heads * head, hidden_, qkv_bias);
    add_linear(prefix + "k_proj", model_.kv_heads * head, hidden_, qkv_bias);
    add_linear(prefix + "v_proj", model_.kv_heads * head, hidden_, qkv_bias);
    add_linear(prefix + "o_proj", hidden_, model_.heads * head, bias);
    if (!qwen3) return;
    add(prefix + "q_norm.weight", {head});
    add(prefix + "k_norm.weight", {head});
  }

  void add_latent_attention(const std::string& prefix) {
    const bool bias = config_.flag("attention_bias");
    const std::int64_t plain = config_.size("qk_nope_head_dim");
    const std::int64_t rotary = config_.size("qk_rope_head_dim");
    const std::int64_t value = config_.size("v_head_dim");
    if (config_.is_null("q_lora_rank")) {
      add_linear(prefix + "q_proj", model_.heads * (plain + rotary), hidden_);
    } else {
      const std::int64_t q_rank = config_.size("q_lora_rank");
      add_linear(prefix + "q_a_proj", q_rank, hidden_, bias);
      add(prefix + "q_a_layernorm.weight", {q_rank});
      add_linear(prefix + "q_b_proj", model_.heads * (plain + rotary), q_rank);
    }
    const std::int64_t kv_rank = config_.size("kv_lora_rank");
    add_linear(prefix + "kv_a_proj_with_mqa", kv_rank + rotary, hidden_, bias);
    add(prefix + "kv_a_layernorm.weight", {kv_rank});
    add_linear(prefix + "kv_b_proj", model_.heads * (plain + value), kv_rank);
    add_linear(prefix + "o_proj", hidden_, model_.heads * value, bias);
  }

  void add_mlp(const std::string& prefix, std::int64_t size) {
    const bool numbered = family_ == Family::Mixtral;
    const bool bias = family_ == Family::Llama && config_.flag("mlp_bias");
    add_linear(prefix + (numbered ? "w1" : "gate_proj"), size, hidden_, bias);
    add_linear(prefix + (numbered ? "w3" : "up_proj"), size, hidden_, bias);
    add_linear(prefix + (numbered ? "w2" : "down_proj"), hidden_, size, bias);
  }

  [[nodiscard]] bool has_experts(std::int64_t layer) const {
    if (model_.experts == 0) return false;
    if (family_ == Family::Mixtral) return true;
    if (family_ == Family::DeepseekV3) return layer >= config_.count("first_k_dense_replace");
    return !dense_.contains(layer) && (layer + 1) % config_.size_or("decoder_sparse_step", 1) == 0;
  }

  void add_experts(const std::string& prefix) {
    const std::int64_t size =
        config_.size(family_ == Family::Mixtral ? "intermediate_size" : "moe_intermediate_size");
    for (std::int64_t expert = 0; expert < model_.experts; ++expert) {
      add_mlp(fmt::format("{}experts.{}.", prefix, expert), size);
    }
    add(prefix + "gate.weight", {model_.experts, hidden_});
    if (family_ == Family::Qwen2Moe) {
      add_mlp(prefix + "shared_expert.", config_.size("shared_expert_intermediate_size"));
      add(prefix + "shared_expert_gate.weight", {1, hidden_});
    } else if (family_ == Family::DeepseekV3) {
      add(prefix + "gate.e_score_correction_bias", {model_.experts}, DType::Float32);
      add_mlp(prefix + "shared_experts.", size * config_.count("n_shared_experts"));
    }
  }

  const Settings& config_;
  Family family_;
  Architecture model_;
  std::int64_t hidden_;
  DType dtype_;
  std::optional<Quantization> fp8_;
  std::set<std::int64_t> dense_;
  Model tensors_;
};

}  // namespace

Architecture parse_architecture(std::string_view json) {
  const Settings config(safetensors::parse_file(json, "config"));
  return architecture_of(config, family_of(config));
}

void check_quantization(std::string_view json) {
  quantization_of(Settings(safetensors::parse_file(json, "config")));
}

Model parse_tensors(std::string_view json, std::optional<DType> dtype) {
  const Settings config(safetensors::parse_file(json, "config"));
  return TensorLister(config, dtype).list();
}

}  // namespace shardwire::tools::job
