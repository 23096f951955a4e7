"""Tiny random models of real architectures."""

import tokenizers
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
VISION_TOKENS = {"image_pad": 246, "video_pad": 247, "vision_start": 248, "vision_end": 249}
SETTINGS = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "bloom": TOKENS | {"hidden_size": 128, "n_layer": 2, "n_head": 4},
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
    "qwen3_vl": {
        "text_config": TEXT | {"rope_parameters": MROPE},
        "vision_config": VISION,
        "image_token_id": VISION_TOKENS["image_pad"],
        "video_token_id": VISION_TOKENS["video_pad"],
        "vision_start_token_id": VISION_TOKENS["vision_start"],
        "vision_end_token_id": VISION_TOKENS["vision_end"],
    },
}
SETTINGS["qwen3_vl_moe"] = SETTINGS["qwen3_vl"] | {
    "text_config": SETTINGS["qwen3_moe"]
    | {"rope_parameters": MROPE, "moe_intermediate_size": 96, "norm_topk_prob": True}
}


def tiny(model_type, seed=0, **changes):
    torch.manual_seed(seed)
    config = hf.AutoConfig.for_model(model_type, **SETTINGS[model_type] | changes)
    has_vision = "vision_config" in SETTINGS[model_type]
    auto = hf.AutoModelForImageTextToText if has_vision else hf.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32).eval()
    model.config.architectures = [type(model).__name__]
    return model


def save_processor(folder):
    """vLLM starts no vision model without a tokenizer and an image processor."""
    special = {number: f"<|{name}|>" for name, number in VISION_TOKENS.items()}
    vocabulary = {special.get(number, f"t{number}"): number for number in range(250)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="t0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="t2", additional_special_tokens=list(special.values())
    )
    sizes = {"patch_size": 16, "size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64}}
    processor = hf.Qwen3VLProcessor(
        hf.Qwen2VLImageProcessor(**sizes), tokenizer, hf.Qwen3VLVideoProcessor(**sizes)
    )
    processor.save_pretrained(folder)
    return processor
