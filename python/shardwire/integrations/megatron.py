"""Publishes a GPTModel of Megatron-Core under the keys of its Hugging Face checkpoint."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import shardwire as sw
from shardwire.integrations._versions import require_version

require_version("megatron-core", "0.16")

import torch  # noqa: E402
from megatron.core.dist_checkpointing.mapping import (  # noqa: E402
    ShardedTensor,
    ShardedTensorFactory,
)

__all__ = ["weights"]

_MODEL_TYPES = (
    "deepseek_v3",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
)
_VOCABULARY = {
    "embedding.word_embeddings.weight": "model.embed_tokens.weight",
    "output_layer.weight": "lm_head.weight",
}
_LAYER = re.compile(r"decoder\.layers\.(?:(\d+)\.)?(.*)")
_IN_LAYER = {
    "input_layernorm": "input_layernorm",
    "self_attention.linear_qkv.layer_norm": "input_layernorm",
    "self_attention.linear_qkv": "self_attn.{}_proj",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc1.layer_norm": "post_attention_layernorm",
    "mlp.linear_fc1": "mlp.{}_proj",
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.router": "mlp.gate",
    "mlp.experts.experts.linear_fc1": "mlp.experts.#.{}_proj",
    "mlp.experts.experts.linear_fc2": "mlp.experts.#.down_proj",
    "mlp.shared_experts.linear_fc1": "mlp.shared_expert.{}_proj",
    "mlp.shared_experts.linear_fc2": "mlp.shared_expert.down_proj",
    "mlp.shared_experts.gate": "mlp.shared_expert_gate",
}
"""By Megatron's name for a weight or bias, less that word. "#" stands for the expert's number."""
_IN_DEEPSEEK_LAYER = {
    "self_attention.linear_q_proj": "self_attn.q_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_q_up_proj.layer_norm": "self_attn.q_a_layernorm",
    "self_attention.q_layernorm": "self_attn.q_a_layernorm",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    "self_attention.linear_kv_up_proj.layer_norm": "self_attn.kv_a_layernorm",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "mlp.router.expert": "mlp.gate.e_score_correction",
    "mlp.shared_experts.linear_fc1": "mlp.shared_experts.{}_proj",
    "mlp.shared_experts.linear_fc2": "mlp.shared_experts.down_proj",
}
_IN_MIXTRAL = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_OTHER_MEANINGS = {
    "gated_linear_unit": True,
    "layernorm_zero_centered_gamma": False,
    "attention_output_gate": False,
    "rotary_interleaved": False,
}
"""With another value of one of these, tensors of the same names would hold something else."""


class _Rows(NamedTuple):
    """`size` rows from `start` in Megatron's whole tensor are those from `at` of `key`."""

    start: int
    size: int
    key: str
    at: int
    total: int


def _setting(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)


def _check_configs(model: Any, config: Any) -> None:
    own, model_type = model.config, _setting(config, "model_type")
    if model_type not in _MODEL_TYPES:
        raise sw.Unsupported(
            f"the keys of the model type {model_type!r} are not known, only those of "
            + ", ".join(_MODEL_TYPES)
        )
    for name, needed in _OTHER_MEANINGS.items():
        if bool(getattr(own, name)) != needed:
            raise sw.Unsupported(f"a checkpoint of {model_type} needs {name}={needed} in Megatron")
    pairs = {
        "num_hidden_layers": own.num_layers,
        "hidden_size": own.hidden_size,
        "num_attention_heads": own.num_attention_heads,
        "num_key_value_heads": own.num_query_groups,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
    }
    if own.multi_latent_attention:  # It rotates neighbouring elements, and has no groups.
        del pairs["num_key_value_heads"]
        pairs["rope_interleave"] = True
    for name, value in pairs.items():
        if _setting(config, name) not in (None, value):
            raise sw.InvalidArgument(
                f"the config has {name}={_setting(config, name)}, but Megatron's model has {value}"
            )
    if not isinstance(_setting(config, "vocab_size"), int):
        raise sw.InvalidArgument("the config has no vocab_size")


def _grouped_qkv(pattern: str, total: int, own: Any) -> Iterator[_Rows]:
    """Each group has its query heads, then one key head and one value head."""
    groups, head = own.num_query_groups, own.kv_channels
    sizes = {"q": own.num_attention_heads // groups * head, "k": head, "v": head}
    if total != groups * sum(sizes.values()):
        raise sw.Unsupported(f"'{pattern.format('qkv')}' has {total} rows, unlike its heads")
    start = 0
    for group, (name, size) in itertools.product(range(groups), sizes.items()):
        yield _Rows(start, size, pattern.format(name), group * size, groups * size)
        start += size


def _key_of(shard: Any, model_type: str) -> str | None:
    """With "{}" where the tensor is several of the checkpoint's."""
    if shard.key == "decoder.final_layernorm.weight":
        return "model.norm.weight"
    layer = _LAYER.fullmatch(shard.key)
    tensor = layer and re.fullmatch(r"(.*)([._])(weight|bias)", layer[2])
    names = {**_IN_LAYER, **_IN_DEEPSEEK_LAYER} if model_type == "deepseek_v3" else _IN_LAYER
    if not layer or not tensor or tensor[1] not in names:
        return None
    # Layers that are all alike, and experts, are counted in leading dims that no tensor has.
    numbers = [*filter(None, [layer[1]]), *shard.global_offset[: shard.prepend_axis_num]]
    name = names[tensor[1]]
    if len(numbers) != 1 + name.count("#"):
        return None
    joint = "_" if name.endswith("correction") else "."
    return f"model.layers.{numbers[0]}.{name.replace('#', str(numbers[-1]))}{joint}{tensor[3]}"


def _rows_of(shard: Any, own: Any, config: Any) -> list[_Rows]:
    total, model_type = shard.global_shape[shard.prepend_axis_num], _setting(config, "model_type")
    if shard.key in _VOCABULARY:
        if (size := _setting(config, "vocab_size")) > total:
            raise sw.InvalidArgument(f"the config has {size} tokens, but Megatron's model {total}")
        return [_Rows(0, size, _VOCABULARY[shard.key], 0, size)]
    if (key := _key_of(shard, model_type)) is None:
        raise sw.Unsupported(
            f"no key of a {model_type} checkpoint is known for '{shard.key}'; "
            "if readers do not need it, name it in skip="
        )
    if "{}" not in key:
        rows = [_Rows(0, total, key, 0, total)]
    elif ".self_attn." in key:
        rows = list(_grouped_qkv(key, total, own))
    else:  # Megatron's factory has put all ranks' gate projections before their up projections.
        half = total // 2
        rows = [
            _Rows(0, half, key.format("gate"), 0, half),
            _Rows(half, half, key.format("up"), 0, half),
        ]
    for old, new in _IN_MIXTRAL.items() if model_type == "mixtral" else ():
        rows = [each._replace(key=each.key.replace(old, new)) for each in rows]
    return rows


def _shards_of(entry: Any) -> list[Any]:
    if not isinstance(entry, ShardedTensorFactory):
        return [entry] if isinstance(entry, ShardedTensor) else []
    built, memory = entry.build(), entry.data.untyped_storage().data_ptr()
    if not isinstance(built, list) or any(
        each.data.untyped_storage().data_ptr() != memory for each in built
    ):
        raise sw.Unsupported(
            f"Megatron copies '{entry.key}' to save it, as legacy grouped GEMM does"
        )
    return built


def _parts_of(model: Any, config: Any, skip: Sequence[str]) -> Iterator[sw.Part]:
    buffers = {buffer.data_ptr() for buffer in model.buffers()}
    for entry in model.sharded_state_dict().values():
        if any(fnmatchcase(entry.key, pattern) for pattern in ("*_extra_state", *skip)):
            continue
        for shard in _shards_of(entry):
            tensor = shard.data.detach()
            first, *offsets = shard.global_offset[shard.prepend_axis_num :]
            _, *others = shard.global_shape[shard.prepend_axis_num :]
            for start, count, key, at, total in _rows_of(shard, model.config, config):
                begin, end = max(start, first), min(start + count, first + len(tensor))
                if begin < end:
                    view = tensor[begin - first : end - first]
                    held = sw.Slice((at + begin - start, *offsets), view.shape)
                    is_buffer = tensor.data_ptr() in buffers
                    yield sw.Part(key, view, held, (total, *others), snapshot=is_buffer)


def _unwrapped(model: Any) -> Any:
    """Takes off DistributedDataParallel and Float16Module."""
    while isinstance(getattr(model, "module", None), torch.nn.Module):
        model = model.module
    if not hasattr(model, "share_embeddings_and_output_weights"):
        raise sw.InvalidArgument(f"give a GPTModel or a list of them, not a {type(model).__name__}")
    return model


def _addresses(models: list[Any]) -> list[tuple[int, int, torch.dtype]]:
    tensors = (t for model in models for t in (*model.parameters(), *model.buffers()))
    return [(id(t.untyped_storage()), t.data_ptr(), t.dtype) for t in tensors]


def weights(model: Any, config: Any, *, skip: Sequence[str] = ()) -> Callable[[], list[sw.Part]]:
    """For `share`: views of this rank's shards, under the keys of the Hugging Face checkpoint.

    `model` is a GPTModel, or a rank's list of them under virtual pipeline parallelism. `config` is
    the checkpoint's config, as an object or a dict. A tensor that the checkpoint has no key for is
    refused, unless a shell pattern in `skip` matches its name in Megatron, as "mtp.*" may.
    """
    models = [_unwrapped(each) for each in (model if isinstance(model, list | tuple) else [model])]
    for each in models:
        _check_configs(each, config)
    skip = [skip] if isinstance(skip, str) else skip
    known: tuple[object, list[sw.Part]] = None, []

    def parts() -> list[sw.Part]:
        nonlocal known
        # Offloading, and Megatron's own buffers, give the parameters new memory.
        if (addresses := _addresses(models)) != known[0]:
            known = addresses, [part for each in models for part in _parts_of(each, config, skip)]
        return known[1]

    return parts
