"""The whole tensor-parallel layout of a Llama or Qwen worker."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from shardwire._errors import InvalidArgument
from shardwire._parts import ModelPart, Part, list_parts
from shardwire._tensors.modules import Module, is_module, module_parts, warn_of_copies
from shardwire.layouts._attention import fused_qkv, heads_of_rank
from shardwire.layouts._experts import stacked_experts
from shardwire.layouts._ranges import Segment, joined, scaled, shape_of
from shardwire.layouts._tensors import fused_gate_up, padded_vocab, sharded

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
# Engines pad a rank's rows by less than 256, so only a smaller vocabulary can fit in one rank's.
_SMALL_VOCABULARY = 512


@dataclass(frozen=True)
class _Worker:
    """One tensor-parallel rank. It finds the Parts that a tensor holds from its name."""

    config: Any
    rank: int
    world_size: int
    expert_ids: tuple[int, ...] | None
    expert_keys: str

    def setting(self, *names: str, default: int | None = None) -> int:
        """The first of these settings that the config has."""
        for name in names:
            is_dict = isinstance(self.config, Mapping)
            value = self.config.get(name) if is_dict else getattr(self.config, name, None)
            if value is not None:
                return int(value)
        if default is None:
            raise InvalidArgument(f"the config has no {names[0]}")
        return default

    def parts_of(self, name: str, tensor: Any) -> list[Part]:
        *path, layer, kind = ["", *name.split(".")]
        if layer in ("embed_tokens", "lm_head"):
            return self.vocabulary(name, tensor)
        if layer == "experts":
            return self.experts(name.removesuffix(kind), kind, tensor)
        if kind == "bias" and layer in ("o_proj", "down_proj"):
            return [Part(name, tensor)]  # It is added once, after the ranks' sum.
        if kind in ("weight", "bias"):
            pattern = name.removesuffix(f"{layer}.{kind}") + "{}." + kind
            if layer in ("qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj"):
                return self.attention(pattern, layer, tensor)
            if layer in ("gate_up_proj", "gate_proj", "up_proj", "down_proj"):
                return self.mlp(pattern, layer, tensor, path)
        return [Part(name, tensor)]

    def vocabulary(self, name: str, tensor: Any) -> list[Part]:
        size, rows = self.setting("vocab_size"), shape_of(name, tensor, 0)[0]
        if rows >= size >= _SMALL_VOCABULARY:
            return padded_vocab(name, tensor, vocab_size=size)
        if rows == size and self.rank > 0:
            warnings.warn(
                f"'{name}' has {rows} rows, as the whole vocabulary has, and they are taken for "
                f"padding on rank {self.rank}; if every rank holds all of it, give a Part for it",
                stacklevel=4,
            )
        return padded_vocab(
            name, tensor, vocab_size=size, rank=self.rank, world_size=self.world_size
        )

    def attention(self, pattern: str, layer: str, tensor: Any) -> list[Part]:
        num_heads = self.setting("num_attention_heads")
        num_kv_heads = self.setting("num_key_value_heads", default=num_heads)
        head_dim = self.setting("head_dim", default=self.setting("hidden_size") // num_heads)
        sharding = {
            "num_heads": num_heads,
            "num_kv_heads": num_kv_heads,
            "rank": self.rank,
            "world_size": self.world_size,
        }
        if layer == "qkv_proj":
            keys = pattern.format("q_proj"), pattern.format("k_proj"), pattern.format("v_proj")
            return fused_qkv(keys, tensor, head_dim=head_dim, **sharding)
        heads, kv_heads = heads_of_rank(**sharding)
        held, total = (kv_heads, num_kv_heads) if layer[0] in "kv" else (heads, num_heads)
        segment = Segment(pattern.format(layer), scaled(held, head_dim), total * head_dim)
        return joined(tensor, 1 if layer == "o_proj" else 0, [segment])

    def mlp(self, pattern: str, layer: str, tensor: Any, path: list[str]) -> list[Part]:
        rank, world_size = self.rank, self.world_size
        if path[-2:-1] == ["experts"]:  # A module for each expert, under its global id.
            size = self.setting("moe_intermediate_size", "intermediate_size")
            rank, world_size = self.expert_rank_and_world_size()
        elif path[-1] == "shared_expert":
            size = self.setting("shared_expert_intermediate_size")
        else:
            size = self.setting("intermediate_size")
        if layer == "gate_up_proj":
            keys = pattern.format("gate_proj"), pattern.format("up_proj")
            return fused_gate_up(keys, tensor, size=size, rank=rank, world_size=world_size)
        key, dim = pattern.format(layer), 1 if layer == "down_proj" else 0
        return sharded(key, tensor, dim=dim, size=size, rank=rank, world_size=world_size)

    def expert_rank_and_world_size(self) -> tuple[int, int]:
        return (self.rank, self.world_size) if self.expert_ids is None else (0, 1)

    def experts(self, prefix: str, kind: str, tensor: Any) -> list[Part]:
        size = self.setting("moe_intermediate_size", "intermediate_size")
        rank, world_size = self.expert_rank_and_world_size()
        if self.expert_keys == "stacked":
            gate, up, down = (prefix + end for end in ("gate_up_proj", "gate_up_proj", "down_proj"))
        else:
            gate, up, down = (f"{prefix}{{}}.{end}_proj.weight" for end in ("gate", "up", "down"))
        sharding = {"size": size, "rank": rank, "world_size": world_size}
        if kind in ("w13_weight", "gate_up_proj"):
            parts = fused_gate_up((gate, up), tensor, dim=1, **sharding)
        elif kind in ("w2_weight", "down_proj"):
            parts = sharded(down, tensor, dim=2, **sharding)
        else:
            return [Part(prefix + kind, tensor)]
        count = self.setting("num_experts", "num_local_experts")
        ids = range(count) if self.expert_ids is None else self.expert_ids
        return stacked_experts(parts, expert_ids=ids, num_experts=count)


def tensor_parallel(
    model: Module | Mapping[str, Any],
    config: Any,
    *,
    rank: int,
    world_size: int,
    expert_ids: Iterable[int] | None = None,
    expert_keys: Literal["stacked", "separate"] = "stacked",
) -> list[Part]:
    """The Parts of one rank of a Llama or Qwen worker, under the keys of Hugging Face's model.

    `model` is a module or state dict with the same names, fused or not: `qkv_proj`, `gate_up_proj`,
    and `experts.w13_weight` and `experts.w2_weight`. Any other tensor is whole on every rank.
    So is an embedding or head that has rows for the whole vocabulary, if that has 512 or more.
    `config` is the model's config, as an object or a dict.

    Every expert is sharded like an MLP, unless `expert_ids` lists those that this rank holds whole.
    The keys have the experts "stacked" (`experts.gate_up_proj`), as Transformers 5 has in memory,
    or "separate" (`experts.0.gate_proj.weight`), as checkpoints and earlier releases have.
    """
    if expert_keys not in ("stacked", "separate"):
        raise InvalidArgument(f"expert_keys must be 'stacked' or 'separate', not {expert_keys!r}")
    entries: list[ModelPart]
    state = model.state_dict() if hasattr(model, "state_dict") else model
    if is_module(model):
        entries, _ = module_parts(model, state)
        copies = [entry.key for entry in entries if entry.is_copy]
        warn_of_copies(copies, "neither do the Parts", stacklevel=2)
    else:
        listed = list_parts(state)
        entries = [ModelPart(part.key, part.tensor, snapshot=part.snapshot) for part in listed]
    ids = None if expert_ids is None else tuple(expert_ids)
    worker = _Worker(config, rank, world_size, ids, expert_keys)

    # The source decides whether the head is tied. The config only says what to do if it has none.
    embedding = next((e.key for e in entries if e.key.endswith(_EMBEDDING)), f"model.{_EMBEDDING}")
    head = next((entry.key for entry in entries if entry.key.endswith(_HEAD)), None)
    absent_head = embedding.removesuffix(_EMBEDDING).removesuffix("model.") + _HEAD
    is_tied = worker.setting("tie_word_embeddings", default=0)
    parts: list[Part] = []
    for entry in entries:
        parts += [
            replace(
                entry,
                key=piece.key,
                tensor=piece.tensor,
                slice=piece.slice,
                global_shape=piece.global_shape,
                fallback_key=embedding if is_tied and entry.key == head else "",
                tied_key=absent_head if is_tied and head is None and entry.key == embedding else "",
            )
            for piece in worker.parts_of(entry.key, entry.tensor)
        ]
    return parts
