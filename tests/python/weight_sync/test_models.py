"""Whole Hugging Face models, tiny and random, into fused tensor-parallel workers."""

import re

import pytest
import torch
import torch.distributed as dist

import shardwire as sw
from tensors import identical

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
MOE = {"moe_intermediate_size": 12, "num_experts": 8, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {"head_dim": 4},
    "qwen2_moe": {**MOE, "shared_expert_intermediate_size": 20},
    "qwen3_moe": {**MOE, "mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 8},
}
CUT_DIMS = {
    "embed_tokens|lm_head|[qkv]_proj|(gate|up)_proj\\.": 0,
    "(o|down)_proj.weight": 1,
}


def random_model(family, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **{**SMALL, **settings})
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return model


def separate_experts(state):
    """The state dict as a checkpoint has it."""
    separate = {}
    for key, tensor in state.items():
        prefix, _, kind = key.rpartition(".")
        if not prefix.endswith("experts"):
            separate[key] = tensor
            continue
        names = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else ["down_proj"]
        for expert, matrix in enumerate(tensor):
            for name, piece in zip(names, matrix.chunk(len(names)), strict=True):
                separate[f"{prefix}.{expert}.{name}.weight"] = piece
    return separate


def cut_by_hand(key, tensor, rank, size, expert_ids):
    if key.endswith(("experts.gate_up_proj", "experts.down_proj")):
        if expert_ids is not None:
            return tensor[expert_ids]
        if key.endswith("down_proj"):
            return tensor.chunk(size, 2)[rank]
        return torch.cat([half.chunk(size, 1)[rank] for half in tensor.chunk(2, 1)], 1)
    if re.search("embed_tokens|lm_head", key):
        tensor = torch.cat([tensor, torch.zeros(64 - len(tensor), tensor.shape[1])])
    if re.search("[kv]_proj", key):
        return tensor.chunk(2)[rank * 2 // size]
    dims = [dim for pattern, dim in CUT_DIMS.items() if re.search(pattern, key)]
    return tensor.chunk(size, dims[0])[rank] if dims else tensor


def fuse(state):
    """Under the names that vLLM and SGLang use."""
    fused = {}
    for key, tensor in state.items():
        name = key.replace("experts.gate_up_proj", "experts.w13_weight")
        name = name.replace("experts.down_proj", "experts.w2_weight")
        name = re.sub(r"\.(gate|up)_proj", ".gate_up_proj", re.sub("[qkv]_proj", "qkv_proj", name))
        fused[name] = torch.cat([fused[name], tensor]) if name in fused else tensor
    return fused


def check_worker(client, state, config, rank, size, expert_ids, expert_keys, arrange):
    cut = {key: cut_by_hand(key, tensor, rank, size, expert_ids) for key, tensor in state.items()}
    expected = arrange(cut)
    worker = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    parts = sw.layouts.tensor_parallel(
        worker, config, rank=rank, world_size=size, expert_ids=expert_ids, expert_keys=expert_keys
    )
    client.subscribe(expert_keys, parts).pull()
    return [name for name in worker if not identical(worker[name], expected[name])]


def wrong_tensors(address, family):
    model = random_model(family, **FAMILIES[family])
    state = model.state_dict()
    checkpoint = separate_experts(state)
    if model.config.tie_word_embeddings:
        del checkpoint["lm_head.weight"]
    wrong = []
    with sw.Volume(address) as volume, sw.Client(address) as client:
        shares = [volume.share("stacked", model), volume.share("separate", checkpoint)]
        for share in shares:
            share.publish(1)
        for size, rank in [(2, 0), (2, 1), (4, 1), (4, 2), (4, 3)]:
            for ids in (None, list(range(rank, 8, size))):
                for keys, config, arrange in [
                    ("stacked", model.config, fuse),
                    ("separate", model.config.to_dict(), fuse),
                    ("stacked", model.config, dict),
                ]:
                    wrong += check_worker(client, state, config, rank, size, ids, keys, arrange)
            if "experts.gate_up_proj" in "".join(state):
                config = model.config
                wrong += check_worker(
                    client, state, config, rank, size, None, "separate", separate_experts
                )
    return wrong


@pytest.mark.parametrize("family", FAMILIES)
def test_one_call_gives_a_workers_whole_layout(registry, new_process, family):
    assert new_process().call(wrong_tensors, registry.address, family) == []


def run_example(folder):
    import main

    if dist.get_rank() == 0:
        # As in SmolLM2-135M, neither kind of head divides between two workers.
        heads = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}
        model = random_model("llama", vocab_size=100, tie_word_embeddings=True, **heads)
        model.save_pretrained(folder)
    dist.barrier()
    return list(main.run(folder, steps=3))


def test_the_example_syncs_fsdp_into_fused_workers(ranks, tmp_path):
    outputs = ranks.run(run_example, str(tmp_path))
    for trainer in outputs[:2]:
        losses = [float(line.split()[-1]) for line in trainer]
        assert losses[0] > losses[1] > losses[2]
    for *steps, table in outputs[2:]:
        assert ["15 tensors bit-identical and unmoved" in line for line in steps] == [True] * 3
        assert "'policy' version 3" in table
