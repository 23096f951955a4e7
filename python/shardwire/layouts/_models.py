"""The whole layout of a tensor-parallel worker, from rules."""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from shardwire._errors import InvalidArgument
from shardwire._parts import ModelPart, Part, list_parts
from shardwire._tensors.modules import Module, is_module, module_parts, warn_of_copies
from shardwire.layouts._attention import heads_of_rank
from shardwire.layouts._experts import stacked_experts
from shardwire.layouts._known_rules import KNOWN_RULES, expert_count, kv_heads
from shardwire.layouts._ranges import Segment, check_rank, chunk, joined, scaled, shape_of
from shardwire.layouts._rules import Config, Cut, Rule, RuleTable
from shardwire.layouts._scales import DEFAULT_BLOCK, SUFFIX, block_scales
from shardwire.layouts._tensors import padded_vocab, sharded

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
# Engines pad a rank's rows by less than 256, so only a smaller vocabulary can fit in one rank's.
_SMALL_VOCABULARY = 512
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_MOST_NAMED = 8
_WHOLE = Rule("*")


def _unwrapped(name: str) -> str:
    """The name that a layer's tensor had before a LoRA adapter wrapped the layer."""
    return name.replace(".base_layer.", ".")


def _with_layer(name: str, layer: str) -> str:
    """The key of another layer beside that of `name`. A bare tensor counts as a layer."""
    if not layer:
        return name
    path = name.split(".")
    path[-2 if path[-1] in ("weight", "bias") and len(path) > 1 else -1] = layer
    return ".".join(path)


@dataclass(frozen=True)
class _Worker:
    """One tensor-parallel rank. It finds the Parts that a tensor holds from the tensor's rule."""

    config: Config
    rank: int
    world_size: int
    expert_ids: tuple[int, ...] | None

    def parts_of(self, name: str, tensor: Any, rule: Rule, scales: Any = None) -> list[Part]:
        """With `scales`, the Parts of those, which are cut as the tensor is."""
        worker = self
        if self.expert_ids is not None and (rule.stacked or ".experts." in f".{name}"):
            worker = replace(self, rank=0, world_size=1)  # A rank holds its experts whole.
        parts = worker.cut(name, tensor, rule)
        if scales is not None and rule.dim is None:
            parts = [Part(name + SUFFIX, scales)]
        elif scales is not None:
            block = self.config.weight_block() or DEFAULT_BLOCK
            parts = block_scales(parts, scales, dim=rule.dim or 0, block=block)
        if not rule.stacked:
            return parts
        count = expert_count(self.config)
        ids = range(count) if self.expert_ids is None else self.expert_ids
        return stacked_experts(parts, expert_ids=ids, num_experts=count)

    def cut(self, name: str, tensor: Any, rule: Rule) -> list[Part]:
        if rule.dim is None:
            return [Part(name, tensor)]
        if not rule.sections:
            return sharded(name, tensor, dim=rule.dim, rank=self.rank, world_size=self.world_size)
        if (first := rule.sections[0]).by == "vocabulary":
            size = self.config.size(first.count) * self.config.size(first.width)
            return self.vocabulary(_with_layer(name, first.layer), tensor, size)
        sizes, stretches = Counter[str](), []
        for section in rule.sections:
            key = _with_layer(name, section.layer)
            count, width = self.config.size(section.count), self.config.size(section.width)
            held = scaled(self.units(section.by, count), width)
            stretches.append((key, range(sizes[key] + held.start, sizes[key] + held.stop)))
            sizes[key] += count * width
        return joined(tensor, rule.dim, [Segment(key, held, sizes[key]) for key, held in stretches])

    def units(self, by: Cut, count: int) -> range:
        place = {"rank": self.rank, "world_size": self.world_size}
        if by == "heads":
            return heads_of_rank(num_heads=count, num_kv_heads=kv_heads(self.config), **place)[0]
        if by == "kv_heads":
            heads = self.config.size("num_attention_heads")
            return heads_of_rank(num_heads=heads, num_kv_heads=count, **place)[1]
        return range(count) if by == "nothing" else chunk(count, **place)

    def vocabulary(self, name: str, tensor: Any, size: int) -> list[Part]:
        rows = shape_of(name, tensor, 0)[0]
        if rows >= size >= _SMALL_VOCABULARY:
            return padded_vocab(name, tensor, vocab_size=size)
        if rows == size and self.rank > 0:
            warnings.warn(
                f"'{name}' has {rows} rows, as the whole vocabulary has, and they are taken for "
                f"padding on rank {self.rank}; if every rank holds all of it, give a Part for it",
                stacklevel=5,
            )
        return padded_vocab(
            name, tensor, vocab_size=size, rank=self.rank, world_size=self.world_size
        )


def _rules_for(
    names: list[str], worker: _Worker, own: RuleTable, known: Sequence[Rule]
) -> list[Rule]:
    """The rule of each name. Refuses all that have none in one error."""
    model_type = worker.config.get("model_type") or ""
    find_known = functools.cache(RuleTable(known, model_type).find)
    rules: list[Rule] = []
    unknown: dict[str, None] = {}
    for name in names:
        pattern = _NUMBER.sub("*", name)
        rule = own.find(name) or find_known(pattern)
        is_expert = worker.expert_ids is not None and ".experts." in f".{name}"
        if rule is None and (worker.world_size > 1 or is_expert):  # One rank cuts nothing.
            unknown[pattern] = None
        rules.append(rule or _WHOLE)
    if unknown:
        listed = ", ".join(f"'{pattern}'" for pattern in list(unknown)[:_MOST_NAMED])
        more = f" and {len(unknown) - _MOST_NAMED} more" if len(unknown) > _MOST_NAMED else ""
        first = next(iter(unknown))
        raise InvalidArgument(
            f"no rule says how to cut {listed}{more}; pass rules=[sw.layouts.Rule('{first}')] if "
            "every rank holds all of it, and add dim=N to the Rule if each holds a chunk of dim N"
        )
    return rules


def _weights_of_scales(
    names: list[str], entries: list[ModelPart], own: RuleTable
) -> dict[str, ModelPart]:
    """The weight of each tensor of block scales, unless the caller has a rule for the scales."""
    by_name = dict(zip(names, entries, strict=True))
    return {
        name: weight
        for name, entry in by_name.items()
        if name.endswith(SUFFIX)
        and (weight := by_name.get(name.removesuffix(SUFFIX))) is not None
        and getattr(entry.tensor, "ndim", 0) == getattr(weight.tensor, "ndim", 0) >= 2
        and own.find(name) is None
    }


def _head_beside(embedding: str) -> str:
    parent = embedding.removesuffix(_EMBEDDING)
    return re.sub(r"model\.(language_model\.)?$", "", parent) + _HEAD


def tensor_parallel(
    model: Module | Mapping[str, Any],
    config: Any,
    *,
    rank: int,
    world_size: int,
    expert_ids: Iterable[int] | None = None,
    expert_keys: Literal["stacked", "separate"] = "stacked",
    rules: Iterable[Rule] = (),
) -> list[Part]:
    """The Parts of one rank of a worker, under the keys of Hugging Face's model.

    `model` is a module or state dict with the same names, fused or not: `qkv_proj`, `gate_up_proj`,
    and `experts.w13_weight` and `experts.w2_weight`. `config` is the model's config, as an object
    or a dict. An embedding or head that has rows for the whole vocabulary, if that has 512 or more,
    is whole on every rank.

    The first rule that matches a tensor's name says how it is cut, and `rules` come before the
    built-in ones. If there are several ranks, a name that no rule matches is refused. The block
    scales NAME_scale_inv are cut as NAME is.

    Every expert is sharded like an MLP, unless `expert_ids` lists those that this rank holds whole.
    The keys have the experts "stacked" (`experts.gate_up_proj`), as Transformers 5 has in memory,
    or "separate" (`experts.0.gate_proj.weight`), as checkpoints and earlier releases have.
    """
    if expert_keys not in ("stacked", "separate"):
        raise InvalidArgument(f"expert_keys must be 'stacked' or 'separate', not {expert_keys!r}")
    own = list(rules) if isinstance(rules, Iterable) else None
    if own is None or not all(isinstance(rule, Rule) for rule in own):
        raise InvalidArgument(f"rules must be a list of sw.layouts.Rule, not {rules!r}")
    check_rank(rank, world_size)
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
    worker = _Worker(Config(config), rank, world_size, ids)
    names = [_unwrapped(entry.key) for entry in entries]
    own_table = RuleTable(own, worker.config.get("model_type") or "")
    weights = _weights_of_scales(names, entries, own_table)
    ruled = [name.removesuffix(SUFFIX) if name in weights else name for name in names]
    found = _rules_for(ruled, worker, own_table, KNOWN_RULES[expert_keys])

    # The source decides whether the head is tied. The config only says what to do if it has none.
    embedding = next((name for name in names if name.endswith(_EMBEDDING)), f"model.{_EMBEDDING}")
    head = next((name for name in names if name.endswith(_HEAD)), None)
    is_tied = worker.config.ties_head()
    parts: list[Part] = []
    for entry, name, rule in zip(entries, names, found, strict=True):
        holds_head = is_tied and head is None and name == embedding
        if name in weights:
            weight = weights[name].tensor
            pieces = worker.parts_of(name.removesuffix(SUFFIX), weight, rule, entry.tensor)
        else:
            pieces = worker.parts_of(name, entry.tensor, rule)
        for piece in pieces:
            fallback = ""
            if is_tied and name == head:
                fallback = embedding
            elif name != entry.key:  # The source's layers may be wrapped too.
                fallback = ".base_layer.".join(piece.key.rsplit(".", 1))
            parts.append(
                replace(
                    entry,
                    key=piece.key,
                    tensor=piece.tensor,
                    slice=piece.slice,
                    global_shape=piece.global_shape,
                    fallback_key=fallback,
                    tied_key=_head_beside(embedding) if holds_head else "",
                )
            )
    return parts
