"""The built-in rules of `tensor_parallel`, for the names of Hugging Face and of engines."""

from collections.abc import Iterator
from dataclasses import replace

from shardwire.layouts._rules import Config, Rule, Section, Size


def kv_heads(config: Config) -> int:
    if config.get("kv_lora_rank"):  # Latent attention gives each head its own keys and values.
        return int(config.num_attention_heads)
    return int(config.get("num_key_value_heads") or config.num_attention_heads)


def expert_count(config: Config) -> int:
    return int(config.first("num_experts", "num_local_experts", "n_routed_experts"))


def _head_dim(config: Config) -> int:
    return int(config.get("head_dim") or config.hidden_size // config.num_attention_heads)


def _query_width(config: Config) -> int:
    if config.get("kv_lora_rank"):
        return int(config.qk_nope_head_dim + config.qk_rope_head_dim)
    gated = config.get("attn_output_gate")
    if gated is None:
        gated = (config.get("model_type") or "").startswith(("qwen3_next", "qwen3_5"))
    return _head_dim(config) * (2 if gated else 1)  # Each head's gate follows its query.


def _value_width(config: Config) -> int:
    return int(config.get("v_head_dim") or _head_dim(config))


def _expert_size(config: Config) -> int:
    return int(config.first("moe_intermediate_size", "intermediate_size"))


def _shared_experts_size(config: Config) -> int:
    count = config.get("n_shared_experts", "num_shared_experts", "moe_num_shared_experts")
    return int(count * _expert_size(config) if count else config.intermediate_size)


def _values_per_key_head(config: Config) -> int:
    return int(config.linear_num_value_heads // config.linear_num_key_heads)


def _linear_value_width(config: Config) -> int:
    return int(_values_per_key_head(config) * config.linear_value_head_dim)


def _by_outputs(layer: str, *sections: Section, model_type: str = "*") -> Rule:
    return Rule((f"{layer}.weight", f"{layer}.bias"), 0, sections, model_type=model_type)


def _by_inputs(layer: str, section: Section) -> Iterator[Rule]:
    yield Rule(f"{layer}.weight", 1, [section])
    yield Rule(f"{layer}.bias")  # It is added once, after the ranks' sum.


def _attention() -> Iterator[Rule]:
    q = Section("num_attention_heads", _query_width, layer="q_proj", by="heads")
    k = Section(kv_heads, _head_dim, layer="k_proj", by="kv_heads")
    v = Section(kv_heads, _value_width, layer="v_proj", by="kv_heads")
    yield _by_outputs("qkv_proj", q, k, v)
    yield from (_by_outputs(section.layer, section) for section in (q, k, v))
    yield from _by_inputs("o_proj", Section("num_attention_heads", _value_width, by="heads"))


def _latent_attention() -> Iterator[Rule]:
    q = Section("q_lora_rank", layer="q_a_proj", by="nothing")
    kv = Section(
        lambda c: c.kv_lora_rank + c.qk_rope_head_dim, layer="kv_a_proj_with_mqa", by="nothing"
    )
    yield from (_by_outputs(section.layer, section) for section in (q, kv))
    yield _by_outputs("fused_qkv_a_proj", q, kv)
    yield _by_outputs("fused_qkv_a_proj_with_mqa", q, kv)
    heads = Section("num_attention_heads", _query_width, by="heads")
    yield _by_outputs("q_b_proj", heads)
    yield _by_outputs(
        "kv_b_proj", replace(heads, width=lambda c: c.qk_nope_head_dim + c.v_head_dim)
    )


def _linear_attention() -> Iterator[Rule]:
    """The gated delta net. Value heads stay with their key head, so key heads are the unit."""

    def heads(width: Size, layer: str = "") -> Section:
        return Section("linear_num_key_heads", width, layer=layer)

    qkv = [heads("linear_key_head_dim"), heads("linear_key_head_dim"), heads(_linear_value_width)]
    z = heads(_linear_value_width, "in_proj_z")
    b, a = heads(_values_per_key_head, "in_proj_b"), heads(_values_per_key_head, "in_proj_a")
    yield _by_outputs("linear_attn.conv1d", *qkv)
    yield _by_outputs("linear_attn.in_proj_qkv", *qkv)
    yield from (_by_outputs(f"linear_attn.{section.layer}", section) for section in (z, b, a))
    yield Rule(("linear_attn.A_log", "linear_attn.dt_bias"), 0, [heads(_values_per_key_head)])
    yield from _by_inputs("linear_attn.out_proj", heads(_linear_value_width))

    # One name, two layouts: Qwen3-Next's key is grouped by head, and Qwen3.5's engines fuse keys.
    grouped = heads(lambda c: 2 * (c.linear_key_head_dim + _linear_value_width(c)))
    yield _by_outputs("in_proj_qkvz", grouped, model_type="qwen3_next")
    pairs = heads(lambda c: 2 * _values_per_key_head(c))
    yield _by_outputs("in_proj_ba", pairs, model_type="qwen3_next")
    fused = [replace(section, layer="in_proj_qkv") for section in qkv]
    yield _by_outputs("in_proj_qkvz", *fused, z, model_type="qwen3_5*")
    yield _by_outputs("in_proj_ba", b, a, model_type="qwen3_5*")


def _mlp(parent: str, size: Size) -> Iterator[Rule]:
    gate, up = Section(size, layer="gate_proj"), Section(size, layer="up_proj")
    yield _by_outputs(f"{parent}gate_up_proj", gate, up)
    yield from (_by_outputs(parent + section.layer, section) for section in (gate, up))
    yield from _by_inputs(f"{parent}down_proj", Section(size))


def _expert_stacks(gate: str, up: str, down: str) -> tuple[Rule, ...]:
    halves = [Section(_expert_size, layer=gate), Section(_expert_size, layer=up)]
    inputs = [Section(_expert_size, layer=down)]
    return (
        Rule(("experts.w13_weight", "experts.gate_up_proj"), 1, halves, stacked=True),
        Rule(("experts.w2_weight", "experts.down_proj"), 2, inputs, stacked=True),
    )


_VOCABULARY = Section("vocab_size", by="vocabulary")
_TOWERS = ("visual", "vision_tower", "vision_model", "audio_tower", "multi_modal_projector")
_NORMS = ("*norm.weight", "*norm.bias")
_ROUTERS = ("gate", "router", "shared_expert_gate")
_CLASSIFIERS = ("score", "classifier", "qa_outputs", "v_head", "value_head")
_SCALES = ("weight_scale", "input_scale", "[qkv]_scale", "_[qkv]_scale", "_prob_scale")

_COMMON = (
    # First, since a tower has layers with the language model's names and other sizes.
    Rule([f"{tower}.*" for tower in _TOWERS]),
    *(_by_outputs(layer, _VOCABULARY) for layer in ("embed_tokens", "lm_head")),
    *_attention(),
    *_latent_attention(),
    *_linear_attention(),
    *_mlp("experts.*.", _expert_size),
    *_mlp("shared_expert.", "shared_expert_intermediate_size"),
    *_mlp("shared_experts.", _shared_experts_size),
    *_mlp("", "intermediate_size"),
    Rule((*_NORMS, *_SCALES, "rotary_emb.*", "e_score_correction_bias")),
    Rule([f"{layer}.{kind}" for layer in _ROUTERS + _CLASSIFIERS for kind in ("weight", "bias")]),
)

KNOWN_RULES = {
    "stacked": _COMMON + _expert_stacks("gate_up_proj", "gate_up_proj", "down_proj"),
    "separate": _COMMON
    + _expert_stacks("{}.gate_proj.weight", "{}.up_proj.weight", "{}.down_proj.weight"),
}
"""By how the keys have the experts. None of them depends on the number of a layer or an expert."""
