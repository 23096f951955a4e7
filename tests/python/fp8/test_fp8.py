"""Block FP8 on one rank: its arithmetic, its settings, and the worker's layout."""

import json

import pytest
import torch
import transformers

import shardwire as sw
from fp8_reference import differences, quantized, quantized_state, varied
from tensors import identical

CONFIG = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "settings", [{}, {"scale": "ue8m0"}, {"block": (1, 32), "eps": 0.25}], ids=str
)
def test_codes_and_scales_are_those_of_pytorch(volume, client, dtype, settings):
    state = {
        "w.ragged": varied(300, 200, dtype=dtype),
        "w.experts": varied(3, 130, 256, dtype=dtype),
        "w.transposed": varied(140, 129, dtype=dtype).T,
        "w.zeros": torch.zeros(4, 4, dtype=dtype),
        "norm": varied(7, dtype=dtype),
    }
    volume.share("model", state, quantize=sw.BlockFP8("w.*", **settings)).publish(1)
    expected = quantized_state(state, list(state)[:-1], **settings)
    assert differences(client, "model", expected) == []


def test_a_pull_moves_half_the_bytes_of_bfloat16(volume, client):
    weight = varied(512, 512)
    volume.share("model", {"w": weight}, quantize=sw.BlockFP8("w")).publish(1)
    outs = {k: torch.empty_like(v) for k, v in quantized_state({"w": weight}, ["w"]).items()}
    assert client.subscribe("model", outs).pull().wire_bytes <= 0.51 * weight.nbytes


def test_the_last_version_is_readable_during_a_step(volume, client):
    state = {"w": varied(64, 64), "norm": varied(64)}
    share = volume.share("model", state, quantize=sw.BlockFP8("w"))
    share.publish(1)
    before = quantized_state({key: each.clone() for key, each in state.items()}, ["w"])
    with share.update(2):
        for tensor in state.values():
            tensor += 1
        assert differences(client, "model", before) == []
    assert differences(client, "model", quantized_state(state, ["w"])) == []


def test_a_config_quantises_what_transformers_would(volume, client):
    config = transformers.Qwen3MoeConfig(
        vocab_size=32,
        hidden_size=16,
        head_dim=8,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=2,
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=8,
    )
    model = transformers.Qwen3MoeForCausalLM(config)
    config.quantization_config = transformers.FineGrainedFP8Config(
        weight_block_size=(4, 8), modules_to_not_convert=["model.layers.1", "lm_head", "o_proj"]
    )
    volume.share("model", model, quantize=sw.BlockFP8.from_config(config)).publish(1)
    scaled = {
        key.removeprefix("model/model.layers.").removesuffix("_proj.weight_scale_inv")
        for key in client.keys("model/")
        if key.endswith("_scale_inv")
    }
    experts = {f"0.mlp.experts.{n}.{each}" for n in (0, 1) for each in ("gate", "up", "down")}
    assert scaled == {"0.self_attn.q", "0.self_attn.k", "0.self_attn.v", *experts}
    codes, scales = quantized(
        model.model.layers[0].mlp.experts.gate_up_proj[1, 8:].detach(), (4, 8)
    )
    key = "model/model.layers.0.mlp.experts.1.up_proj.weight"
    assert identical(client.get(key), codes)
    assert identical(client.get(f"{key}_scale_inv"), scales)


@pytest.mark.parametrize(
    ("key", "shape", "expected"),
    [
        ("model.layers.10.mlp.gate_proj.weight", (8, 8), True),
        ("model.layers.10.self_attn.kv_a_proj_with_mqa.weight", (8, 8), True),
        ("model.layers.10.mlp.experts.gate_up_proj", (2, 8, 8), True),
        ("model.layers.1.mlp.gate_proj.weight", (8, 8), False),
        ("_orig_mod.model.layers.1._checkpoint_wrapped_module.mlp.up_proj.weight", (8, 8), False),
        ("model.layers.7.mlp.shared.up_proj.weight", (8, 8), False),
        ("model.layers.10.mlp.gate.weight", (8, 8), False),
        ("model.layers.10.linear_attn.conv1d.weight", (8, 1, 4), False),
        ("model.layers.10.mlp.up_proj.lora_A.default.weight", (8, 8), False),
        ("model.embed_tokens.weight", (8, 8), False),
        ("lm_head.weight", (8, 8), False),
        ("model.norm.weight", (8,), False),
    ],
)
def test_which_keys_a_config_chooses(key, shape, expected):
    ignored = ["model.layers.1", r"re:.*layers\.\d+\.mlp\.shared$"]
    settings = sw.BlockFP8.from_config({**CONFIG, "ignored_layers": ignored})
    assert settings.matches(key, shape, torch.bfloat16) == expected


def test_a_config_is_read_from_a_folder_or_a_file(tmp_path):
    config = {"text_config": {"quantization_config": {**CONFIG, "scale_fmt": "ue8m0"}}}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    for path in (tmp_path, str(tmp_path / "config.json")):
        assert sw.BlockFP8.from_config(path, keys="w") == sw.BlockFP8(["w"], scale="ue8m0")
    with pytest.raises(sw.InvalidArgument, match="cannot read the config"):
        sw.BlockFP8.from_config(tmp_path / "absent")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"quant_method": None}, sw.InvalidArgument, "no quantization_config"),
        ({"quant_method": "awq"}, sw.Unsupported, "quant_method='awq'"),
        ({"fmt": "e5m2"}, sw.Unsupported, "fmt"),
        ({"activation_scheme": "static"}, sw.Unsupported, "activation_scheme"),
        ({"expert_dtype": "fp4"}, sw.Unsupported, "expert_dtype"),
        ({"weight_block_size": None}, sw.Unsupported, "weight_block_size"),
        ({"weight_block_size": 128}, sw.InvalidArgument, "weight_block_size"),
        ({"modules_to_convert": ["embed_tokens"]}, sw.Unsupported, "keys="),
        ({"modules_to_not_convert": ["(a|b)"]}, sw.Unsupported, "shell pattern"),
    ],
    ids=lambda each: str(each) if isinstance(each, dict) else "",
)
def test_a_config_of_another_format_is_refused(change, error, words):
    with pytest.raises(error, match=words):
        sw.BlockFP8.from_config({**CONFIG, **change})


@pytest.mark.parametrize(
    "arguments",
    [
        {"keys": []},
        {"keys": [1]},
        {"exclude": None},
        {"block": (128,)},
        {"block": (128, -1)},
        {"eps": float("nan")},
        {"eps": "1e-4"},
        {"scale": "e8m0"},
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_once(arguments):
    with pytest.raises(sw.InvalidArgument, match=next(iter(arguments)).removesuffix("s")):
        sw.BlockFP8(**arguments)


def test_share_refuses_what_is_no_setting(volume):
    with pytest.raises(sw.InvalidArgument, match="from_config"):
        volume.share("model", {"w": varied(4, 4)}, quantize=CONFIG)
    with pytest.raises(sw.InvalidArgument, match="only for quantize"):
        volume.share("model", {"w": varied(4, 4)}, group=object())


WORKER = {
    "hidden_size": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "intermediate_size": 16,
    "moe_intermediate_size": 8,
    "num_experts": 2,
    "quantization_config": {**CONFIG, "weight_block_size": [4, 2]},
}


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("published", "expert_keys"),
    [("stacked", "stacked"), ("separate", "separate"), ("separate", "stacked")],
)
def test_scales_lie_beside_their_weights(volume, client, rank, published, expert_keys):
    shapes = {"q_proj": (16, 8), "k_proj": (4, 8), "v_proj": (4, 8), "o_proj": (8, 16)}
    state = {f"{k}.weight": varied(*shape, seed=n) for n, (k, shape) in enumerate(shapes.items())}
    gate, up, down = (varied(2, 8, 8, seed=n) for n in (4, 5, 6))
    if published == "stacked":
        state |= {"experts.gate_up_proj": torch.cat([gate, up], 1), "experts.down_proj": down}
    else:
        for name, stack in {"gate": gate, "up": up, "down": down}.items():
            state |= {f"experts.{n}.{name}_proj.weight": stack[n] for n in (0, 1)}
    volume.share("model", state, quantize=sw.BlockFP8.from_config(WORKER)).publish(1)

    q, k, v, o = (state[f"{name}.weight"] for name in shapes)
    held = {
        "qkv_proj.weight": torch.cat([q.chunk(2)[rank], k, v]),
        "o_proj.weight": o.chunk(2, 1)[rank],
        "experts.w13_weight": torch.cat([gate.chunk(2, 1)[rank], up.chunk(2, 1)[rank]], 1),
        "experts.w2_weight": down.chunk(2, 2)[rank],
    }
    expected = quantized_state(held, held, block=(4, 2))
    worker = {key: torch.zeros(each.shape, dtype=each.dtype) for key, each in expected.items()}
    parts = sw.layouts.tensor_parallel(
        worker, WORKER, rank=rank, world_size=2, expert_keys=expert_keys
    )
    client.subscribe("model", parts).pull()
    assert [key for key in worker if not identical(worker[key], expected[key])] == []


def test_scales_of_a_shard_that_cuts_a_block_are_refused():
    def scales_of(rows, scale_rows):
        weights = sw.layouts.sharded("w", torch.zeros(rows, 200), dim=0, rank=1, world_size=2)
        return sw.layouts.block_scales(weights, torch.zeros(scale_rows, 2))

    (part,) = scales_of(256, 2)
    assert (part.key, part.slice, part.global_shape) == (
        "w_scale_inv",
        sw.Slice((2, 0), (2, 2)),
        (4, 2),
    )
    with pytest.raises(sw.InvalidArgument, match="rows 192:384 of 'w', which cuts a block"):
        scales_of(192, 2)
    with pytest.raises(sw.InvalidArgument, match=r"'w_scale_inv' has shape \(2, 2\)"):
        scales_of(256, 3)
