"""Tiny random models of transformers, and their checkpoints."""

import copy
import tempfile

import torch
from safetensors.torch import load_file

import shardwire as sw
from tensors import identical

TEXT = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE = {"moe_intermediate_size": 6, "num_experts": 6, "num_experts_per_tok": 2}
VIT = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
QWEN_VIT = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "depth": 1,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 16,
}
CAUSAL = {
    "llama": {**TEXT, "tie_word_embeddings": True},
    "gpt2": {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8},
    "qwen3_moe": {**TEXT, **MOE},
    "mixtral": {**TEXT, "num_local_experts": 6},
    "deepseek_v3": {
        **TEXT,
        "moe_intermediate_size": 6,
        "n_routed_experts": 8,
        "first_k_dense_replace": 1,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
    },
    "gpt_oss": {**TEXT, "num_local_experts": 4, "head_dim": 4},
    "gemma3_text": {**TEXT, "head_dim": 4},
}
MULTIMODAL = {
    "gemma3": {"text_config": CAUSAL["gemma3_text"], "vision_config": VIT},
    "llava": {"text_config": TEXT, "vision_config": VIT},
    "qwen2_5_vl": {"text_config": TEXT, "vision_config": QWEN_VIT},
    "qwen3_vl": {"text_config": TEXT, "vision_config": QWEN_VIT},
    "qwen3_vl_moe": {"text_config": {**TEXT, **MOE}, "vision_config": QWEN_VIT},
}
FAMILIES = [*CAUSAL, *MULTIMODAL]


def tiny_model(family, seed=0, **settings):
    import transformers

    auto = "AutoModelForCausalLM" if family in CAUSAL else "AutoModelForImageTextToText"
    settings = copy.deepcopy({**{**CAUSAL, **MULTIMODAL}[family], **settings})
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, auto).from_config(config)
    torch.manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.2)
    return model


def checkpoint_of(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {key: t.clone() for key, t in load_file(f"{folder}/model.safetensors").items()}


def assert_same(got, wanted):
    assert sorted(got) == sorted(wanted)
    assert [key for key in wanted if not identical(got[key], wanted[key])] == []


def assert_published(client, name, checkpoint):
    """The share has these tensors, and no others but those tied to them."""
    got = {key: torch.zeros_like(tensor) for key, tensor in checkpoint.items()}
    parts = [sw.Part(key, tensor) for key, tensor in got.items()]
    with client.subscribe(name, parts) as subscription:
        assert subscription.pull().unread_keys == ()
    assert_same(got, checkpoint)
    assert {f"{name}/{key}" for key in checkpoint} <= set(client.keys(f"{name}/"))
