"""Tiny random models of transformers, and their checkpoints."""

import contextlib
import copy
import math
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard

import shardwire as sw
from tensors import identical

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5, 35, 49]])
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
MOE = {"moe_intermediate_size": 12, "num_experts": 6, "num_experts_per_tok": 2}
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
        "moe_intermediate_size": 12,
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
        # In a job, only rank 0 would write, and wait for the others.
        with mock.patch("torch.distributed.is_initialized", return_value=False):
            model.save_pretrained(folder)
        (file,) = Path(folder).glob("*.safetensors")
        saved = {key: tensor.clone() for key, tensor in load_file(file).items()}
    if model.config.model_type == "qwen3_vl_moe":  # As in its released checkpoints.
        saved |= {key: t.mT.contiguous() for key, t in saved.items() if ".experts." in key}
    return saved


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


def sharded_model(model, how):
    """Under FSDP2. `how` is "hybrid", or the dim along which stacked experts are cut."""
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
    mesh, dim = (mesh, 0) if how == "hybrid" else (dist.init_device_mesh("cpu", (4,)), how)
    for layer in reversed(list(model.modules())):
        if hasattr(layer, "save_pretrained") or "DecoderLayer" in type(layer).__name__:
            fully_shard(layer, mesh=mesh, shard_placement_fn=lambda p: Shard(dim * (p.dim() == 3)))
    return model


def fsdp1(model, **options):
    """Each decoder layer is a unit. On the CPU, FSDP1 needs to be told its device."""

    def is_unit(module, recurse, **_):
        return recurse or "DecoderLayer" in type(module).__name__

    options = {"auto_wrap_policy": is_unit, "device_id": torch.device("cpu"), **options}
    return FullyShardedDataParallel(model, **options)


@contextlib.contextmanager
def no_gather(largest=0):
    """Fails if a collective within it has a tensor of more than that many elements."""
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    collectives = [event for event in profile.events() if event.name.startswith("gloo:")]
    sizes = [math.prod(shape) for event in collectives for shape in event.input_shapes]
    assert max(sizes, default=0) <= largest
