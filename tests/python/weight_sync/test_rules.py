"""`tensor_parallel`'s rules: the built-in ones against real models cut by hand, and a user's."""

import time

import pytest
import torch
import transformers

import shardwire as sw
from shardwire.layouts import Rule, Section, tensor_parallel
from tensors import identical, numbered

SMALL = {
    "vocab_size": 128,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
}
ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 12, "first_k_dense_replace": 1}
LINEAR = {
    "head_dim": 8,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
LATENT = {"kv_lora_rank": 9, "qk_nope_head_dim": 5, "qk_rope_head_dim": 4, "v_head_dim": 7}
BY_ROWS = {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "embed_tokens", "lm_head"}
BY_ROWS |= {"q_b_proj", "kv_b_proj", "A_log", "dt_bias"}
BY_ROWS |= {f"in_proj_{name}" for name in ("qkvz", "ba", "z", "b", "a")}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def randomised(model):
    for tensor in model.state_dict().values():
        tensor.normal_()
    return model


def tiny(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **{**SMALL, **settings})
    return randomised(transformers.AutoModelForCausalLM.from_config(config))


def half_of(key, tensor, rank):
    def halves(sizes, dim):
        return torch.cat([each.chunk(2, dim)[rank] for each in tensor.split(sizes, dim)], dim)

    layer, kind = key.split(".")[-2:]
    if "visual" in key:
        return tensor
    if layer == "experts":
        return halves(12, 1 if kind == "gate_up_proj" else 2)
    if layer in ("conv1d", "in_proj_qkv"):
        return halves([16, 16, 24], 0)
    if {layer, kind} & BY_ROWS:
        return tensor.chunk(2)[rank]
    if layer in ("o_proj", "down_proj", "out_proj") and kind == "weight":
        return tensor.chunk(2, 1)[rank]
    return tensor


def held_by(rank, model, fused):
    held = {key: half_of(key, tensor, rank) for key, tensor in model.state_dict().items()}
    for name, layers in fused.items():
        for key in [key for key in held if f".{layers[0]}." in key]:
            pieces = [held.pop(key.replace(layers[0], layer)) for layer in layers]
            held[key.replace(layers[0], name)] = torch.cat(pieces)
    return held


def wrong_after_pull(client, expected, config, rank, **options):
    worker = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    parts = tensor_parallel(worker, config, rank=rank, world_size=2, **options)
    assert client.subscribe("m", parts).pull(timeout=5).unread_keys == ()
    return [name for name in worker if not identical(worker[name], expected[name])]


def check_both_ranks(volume, client, model, *fusions):
    volume.share("m", model.state_dict()).publish(1)
    for fused in ({}, *fusions):
        for rank, config in enumerate([model.config, model.config.to_dict()]):
            assert wrong_after_pull(client, held_by(rank, model, fused), config, rank) == []


def test_gated_and_linear_attention_grouped_by_head(volume, client):
    moe = {"num_experts": 4, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
    check_both_ranks(volume, client, tiny("qwen3_next", **LINEAR, **moe), FUSED)


def test_linear_attention_whose_keys_an_engine_fuses(volume, client):
    fused = {"in_proj_qkvz": ("in_proj_qkv", "in_proj_z"), "in_proj_ba": ("in_proj_b", "in_proj_a")}
    check_both_ranks(volume, client, tiny("qwen3_5_text", **LINEAR), FUSED | fused)


@pytest.mark.parametrize("count", [1, 2])
def test_shared_experts(volume, client, count):
    model = tiny("glm4_moe", head_dim=8, n_shared_experts=count, **ROUTED)
    check_both_ranks(volume, client, model, FUSED)


def test_latent_attention(volume, client):
    model = tiny("deepseek_v3", q_lora_rank=14, attention_bias=True, **LATENT, **ROUTED)
    down = ("q_a_proj", "kv_a_proj_with_mqa")
    check_both_ranks(
        volume, client, model, {"fused_qkv_a_proj": down}, {"fused_qkv_a_proj_with_mqa": down}
    )


def test_latent_attention_with_a_plain_query(volume, client):
    check_both_ranks(volume, client, tiny("deepseek_v3", q_lora_rank=None, **LATENT, **ROUTED))


def vision_model(tied):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "deepstack_visual_indexes": [0]}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl",
        text_config={**SMALL, "head_dim": 8},
        vision_config=vision,
        tie_word_embeddings=tied,
    )
    return randomised(transformers.AutoModelForImageTextToText.from_config(config))


def test_every_rank_holds_all_of_a_vision_tower(volume, client):
    check_both_ranks(volume, client, vision_model(tied=False), FUSED)


def test_a_vision_models_embedding_also_holds_its_tied_head(volume, client):
    model = vision_model(tied=True)
    volume.share("m", model.state_dict()).publish(1)
    expected = held_by(1, model, FUSED)
    del expected["lm_head.weight"]
    assert wrong_after_pull(client, expected, model.config, 1) == []


def with_base_layers(state):
    return {key.replace("_proj.", "_proj.base_layer."): tensor for key, tensor in state.items()}


@pytest.mark.parametrize("source", [dict, with_base_layers])
def test_layers_that_an_adapter_wraps(volume, client, source):
    model = tiny("llama")
    volume.share("m", source(model.state_dict())).publish(1)
    expected = with_base_layers(held_by(1, model, FUSED))
    assert wrong_after_pull(client, expected, model.config, 1) == []


def test_unknown_names_are_refused_together_with_the_remedy():
    names = ["h.0.attn.wo.weight", "h.1.attn.wo.weight", "h.0.q_proj.lora_B.weight", "norm.weight"]
    with pytest.raises(sw.InvalidArgument) as caught:
        tensor_parallel(dict.fromkeys(names, torch.zeros(2, 2)), SMALL, rank=0, world_size=2)
    assert "cut 'h.*.attn.wo.weight', 'h.*.q_proj.lora_B.weight';" in str(caught.value)
    assert "rules=[sw.layouts.Rule('h.*.attn.wo.weight')]" in str(caught.value)


def test_one_rank_needs_no_rule_unless_experts_are_spread():
    state = {"mlp.experts.w13_bias": torch.zeros(2, 2)}
    assert [part.slice for part in tensor_parallel(state, {}, rank=0, world_size=1)] == [None]
    with pytest.raises(sw.InvalidArgument, match="no rule"):
        tensor_parallel(state, {}, rank=0, world_size=1, expert_ids=[2, 3])


def test_a_name_with_two_layouts_is_refused_without_a_model_type():
    with pytest.raises(sw.InvalidArgument, match="no rule"):
        tensor_parallel({"in_proj_ba.weight": torch.zeros(4, 2)}, LINEAR, rank=0, world_size=2)


def test_a_users_rules_add_to_the_known_ones_and_outrank_them(volume, client):
    shapes = {"wo": (2, 4), "w1": (6, 2), "w3": (6, 2), "0.o_proj": (2, 4), "1.o_proj": (2, 4)}
    source = {
        f"{name}.weight": numbered(*shape, start=20 * index)
        for index, (name, shape) in enumerate(shapes.items())
    }
    source["experts.scale"] = numbered(4, 2)
    volume.share("m", source).publish(1)
    halves = [Section("ffn", 2, layer="w1"), Section(lambda config: config.ffn, 2, layer="w3")]
    rules = [
        Rule("wo.weight", dim=1),
        Rule("w13.*", 0, halves),
        Rule("0.o_proj.weight"),
        Rule("experts.scale", stacked=True),
    ]
    expected = {
        "wo.weight": source["wo.weight"][:, 2:],
        "w13.weight": torch.cat([source["w1.weight"][4:], source["w3.weight"][4:]]),
        "0.o_proj.weight": source["0.o_proj.weight"],
        "1.o_proj.weight": source["1.o_proj.weight"][:, 2:],
        "experts.scale": source["experts.scale"][[3, 1]],
    }
    config = {"ffn": 3, "num_attention_heads": 2, "head_dim": 2, "num_experts": 4}
    assert wrong_after_pull(client, expected, config, 1, rules=rules, expert_ids=[3, 1]) == []


def test_a_rule_that_does_not_fit_the_source_fails_the_pull(volume, client):
    volume.share("m", {"wo.weight": numbered(2, 4)}).publish(1)
    for rule in (Rule("wo.weight"), Rule("wo.weight", dim=0)):
        with pytest.raises(sw.InvalidArgument, match=r"wo\.weight"):
            wrong_after_pull(client, {"wo.weight": torch.zeros(2, 2)}, {}, 0, rules=[rule])


def with_rules(rules):
    return tensor_parallel({"w": torch.zeros(2)}, {}, rank=0, world_size=2, rules=rules)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rule([]), "needs a pattern"),
        (lambda: Rule("w", "rows"), "dim"),
        (lambda: Rule("w", sections=[Section(2)]), "needs a dim"),
        (lambda: Rule("w", 0, Section(2)), "list of Sections"),
        (lambda: Rule("w", 0, stacked=True), "has the experts"),
        (lambda: Rule("w", 1, [Section(2, by="vocabulary")]), "only section"),
        (lambda: Section(2, by="rows"), "one of"),
        (lambda: Section(2.5), "count"),
        (lambda: with_rules(Rule("w")), "list of"),
        (lambda: with_rules({"w": 0}), "list of"),
        (lambda: with_rules([Rule("w", 0, [Section("ffn")])]), "config has no ffn"),
        (lambda: with_rules([Rule("w", 0, [Section(6)])]), "takes 3 in dim 0"),
    ],
)
def test_bad_rules_are_refused(make, message):
    with pytest.raises(sw.InvalidArgument, match=message):
        make()


def test_many_keys_are_quick():
    names = [f"layers.{n // 300}.mlp.experts.{n % 300}.up_proj.weight" for n in range(18_000)]
    state = dict.fromkeys(names, torch.zeros(24, 2))
    start = time.process_time()
    assert len(tensor_parallel(state, SMALL, rank=1, world_size=2)) == len(names)
    assert time.process_time() - start < 5
