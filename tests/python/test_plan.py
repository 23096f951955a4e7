"""`shardwire plan --model` against the real transformers and the Python layouts."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from shardwire import layouts

MODELS = Path(__file__).parents[1] / "tools/models"
SMALL = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}
QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
DEEPSEEK = {
    "num_key_value_heads": 8,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "moe_intermediate_size": 10,
    "first_k_dense_replace": 1,
    "q_lora_rank": 14,
    "kv_lora_rank": 9,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 4,
    "v_head_dim": 7,
}
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied llama": ("llama", {"tie_word_embeddings": True, "head_dim": 4}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "qwen2_moe": (
        "qwen2_moe",
        {**QWEN_MOE, "shared_expert_intermediate_size": 18, "decoder_sparse_step": 2},
    ),
    "qwen3_moe": ("qwen3_moe", {**QWEN_MOE, "mlp_only_layers": [1]}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "deepseek_v3": ("deepseek_v3", {**DEEPSEEK, "attention_bias": True}),
    "deepseek_v3 with q_proj": ("deepseek_v3", {**DEEPSEEK, "q_lora_rank": None}),
}


def plan(model, *flags, source="dp=1", to="dp=1"):
    command = ["shardwire", "plan", "--model", model, "--from", source, "--to", to, "--json"]
    return [json.loads(line) for line in subprocess.check_output([*command, *flags]).splitlines()]


def tensors(model, *flags, **sides):
    return {each["name"]: each for each in plan(model, "--show", "tensors", *flags, **sides)}


def planned_shapes(model, *flags):
    return {name: each["shape"] for name, each in tensors(model, *flags).items()}


def shapes(state):
    return {name: list(tensor.shape) for name, tensor in state.items()}


def small_model(case):
    kind, settings = CASES[case]
    config = transformers.AutoConfig.for_model(kind, **{**SMALL, **settings})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


@pytest.mark.parametrize("case", CASES)
def test_a_config_gives_what_transformers_saves_and_holds(case, tmp_path):
    model = small_model(case)
    model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    saved = shapes(load_file(tmp_path / "model.safetensors"))
    assert planned_shapes(config) == saved

    held = shapes(model.state_dict())
    if model.config.tie_word_embeddings:
        del held["lm_head.weight"]
    stacked = planned_shapes(config, "--stacked-experts")
    assert stacked == held
    assert planned_shapes(tmp_path, "--stacked-experts") == held


@pytest.mark.parametrize("name", ["qwen3-235b-a22b", "kimi-k2"])
def test_a_large_model_is_the_one_that_transformers_builds(name):
    settings = json.loads((MODELS / f"{name}.json").read_text())
    settings.pop("quantization_config", None)
    kind = settings.pop("model_type").replace("kimi_k2", "deepseek_v3")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(kind, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    planned = planned_shapes(MODELS / f"{name}.json", "--stacked-experts", "--dtype", "bf16")
    assert planned == shapes(model.state_dict())


def intervals(text):
    """Of each dim, from "[0:1+6:7, 0:3]"."""
    dims = text.strip("[]").split(", ")
    return [[tuple(map(int, each.split(":"))) for each in dim.split("+")] for dim in dims]


def marked(shape, dims):
    """True at the product of the dims' intervals."""
    mask = torch.ones(shape, dtype=torch.bool)
    for dim, spans in enumerate(dims):
        indices = {index for start, stop in spans for index in range(start, stop)}
        others = torch.tensor(sorted(set(range(shape[dim])) - indices), dtype=torch.long)
        mask.index_fill_(dim, others, False)
    return mask


@pytest.mark.parametrize(
    ("case", "tp", "ep", "keys"),
    [
        ("llama", 2, 1, "separate"),
        ("llama", 8, 1, "separate"),
        ("qwen3", 4, 1, "separate"),
        ("qwen2_moe", 4, 1, "separate"),
        ("qwen3_moe", 4, 1, "stacked"),
        ("qwen3_moe", 2, 2, "stacked"),
        ("qwen3_moe", 2, 2, "separate"),
    ],
)
def test_a_worker_reads_what_tensor_parallel_gives_it(case, tp, ep, keys, tmp_path):
    kind, settings = CASES[case]
    config = {"model_type": kind, "dtype": "bfloat16", **SMALL, **settings, "head_dim": 6}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ["--stacked-experts"] if keys == "stacked" else []
    for rank in range(tp):
        listed = tensors(tmp_path, "--rank", str(rank), *flags, to=f"tp={tp},ep={ep}")
        read = {name: intervals(each["slice"]) for name, each in listed.items() if each["slice"]}
        local = {
            name: torch.empty([sum(stop - start for start, stop in dim) for dim in dims])
            for name, dims in read.items()
        }
        # It refuses a tensor whose shape is not the rank's.
        ids = range(2 * rank, 2 * rank + 2) if ep > 1 else None
        parts = layouts.tensor_parallel(
            local, config, rank=rank, world_size=tp, expert_ids=ids, expert_keys=keys
        )
        covered = {name: torch.zeros(listed[name]["shape"], dtype=torch.bool) for name in read}
        for part in parts:
            shape = listed[part.key]["shape"]
            assert list(part.global_shape or part.tensor.shape) == shape, part.key
            offsets = part.slice.offsets if part.slice else [0] * len(shape)
            box = [[(at, at + size)] for at, size in zip(offsets, part.tensor.shape, strict=True)]
            covered[part.key] |= marked(shape, box)
        for name, dims in read.items():
            assert torch.equal(covered[name], marked(listed[name]["shape"], dims)), name
