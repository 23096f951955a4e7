"""Tiny random models of real architectures."""

import torch
import transformers as hf

TOKENS = {"vocab_size": 250, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TOKENS | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
}
TEXT = DECODER | {"head_dim": 32}
# vLLM's MLA on the CPU takes only DeepSeek's own latent sizes.
DEEPSEEK = DECODER | {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "n_group": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 128,
    "deepstack_visual_indexes": [0],
}
MROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "mrope_section": [6, 5, 5],
    "mrope_interleaved": True,
}
SETTINGS = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "gpt2": TOKENS | {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "qwen3_moe": TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "deepseek_v3": DEEPSEEK,
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "gemma3_text": TEXT
    | {
        "sliding_window": 8,
        "query_pre_attn_scalar": 32,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3_vl": {"text_config": TEXT | {"rope_parameters": MROPE}, "vision_config": VISION},
}


def tiny(model_type, seed=0, **changes):
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(model_type, **SETTINGS[model_type] | changes)
    has_vision = "vision_config" in SETTINGS[model_type]
    auto = hf.AutoModelForImageTextToText if has_vision else hf.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32).eval()
    model.config.architectures = [type(model).__name__]
    return model
