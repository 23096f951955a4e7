"""Reads stacked experts from one key for each expert, and the reverse."""

from __future__ import annotations

import dataclasses
import itertools
import re
from typing import NamedTuple

from shardwire._arguments import Shape
from shardwire._checkpoints._blocks import box_block
from shardwire._checkpoints._boxes import global_shape_of
from shardwire._checkpoints._conversion import Conversion, Piece, Saved, convert
from shardwire._checkpoints._naming import PublishedShapes
from shardwire._errors import InvalidArgument
from shardwire._parts import Part
from shardwire._slices import Slice
from shardwire._tensors.views import can_take_views
from shardwire._tensors.wrappers import bare_key

_STACKED = re.compile(r"((?:.*\.)?experts)\.(gate_up_proj|down_proj)")
_SEPARATE = re.compile(r"((?:.*\.)?experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w[123])\.weight")
_SCALES = "_scale_inv"
"""Block scales stack as their weights do. A stack of them is not split, since a block of it may
hold rows of both the gate and the up projection."""
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_LAYER_NAMES = (".mlp.", ".block_sparse_moe.")
"""Mixtral and its kin have the first in memory, and the second in their checkpoints."""


class _Separate(NamedTuple):
    """The keys of one layer that has a tensor for each expert."""

    names: dict[str, str]
    """What it calls each projection's tensor."""
    shapes: dict[str, Shape]
    ids: set[int]


def is_expert(key: str) -> bool:
    return "experts." in key and bool(_STACKED.fullmatch(key) or _SEPARATE.fullmatch(key))


def _split_suffix(key: str) -> tuple[str, str]:
    return key.removesuffix(_SCALES), _SCALES if key.endswith(_SCALES) else ""


def _separate_layers(published: PublishedShapes) -> dict[tuple[str, str], _Separate]:
    """By prefix, and by the suffix that tells scales from weights."""
    layers: dict[tuple[str, str], _Separate] = {}
    for key, shape in published.items():
        weight, suffix = _split_suffix(key)
        if len(shape) == 2 and (match := _SEPARATE.fullmatch(weight)):
            layer = layers.setdefault((match[1], suffix), _Separate({}, {}, set()))
            projection = _PROJECTIONS.get(match[3], match[3])
            layer.names[projection] = f"{match[3]}.weight{suffix}"
            layer.shapes[projection] = shape
            layer.ids.add(int(match[2]))
    return layers


def _from_separate(part: Part, prefix: str, kind: str, layer: _Separate) -> Saved | None:
    projections = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else ["down_proj"]
    if not all(each in layer.names for each in projections):
        return None
    rows, columns = shape = layer.shapes[projections[0]]
    own = global_shape_of(part)
    # Experts that nobody has published then show up as missing keys.
    count = max(layer.ids) + 1
    if own:
        count = max(count, own[0])
    elif isinstance(part.slice, Slice) and part.slice.shape:
        count = max(count, part.slice.offsets[0] + part.slice.shape[0])
    whole = count, len(projections) * rows, columns
    if own not in (None, whole):
        raise InvalidArgument(
            f"cannot read '{part.key}': its global shape is {own}, but the experts that are "
            f"published under '{prefix}' stack to {whole}"
        )
    pieces = [
        Piece(
            f"{prefix}.{expert}.{layer.names[projection]}",
            shape,
            box_block(part.key, shape, (expert, half * rows, 0), (0, 0)),
        )
        for expert, (half, projection) in itertools.product(range(count), enumerate(projections))
    ]
    return Saved(whole, pieces)


def _from_stacked(
    part: Part, prefix: str, expert: int, name: str, published: PublishedShapes
) -> Saved | None:
    gate_up, down = (published.get(f"{prefix}.{each}") for each in ("gate_up_proj", "down_proj"))
    if gate_up is None or down is None:
        return None
    # Only the two together tell this layout from the transposed one of gpt-oss or Llama 4.
    if len(down) != 3 or gate_up != (down[0], 2 * down[2], down[1]):
        raise InvalidArgument(
            f"cannot read '{part.key}': the experts under '{prefix}' have the shapes {gate_up} and "
            f"{down}, which are not [experts, 2 * size, hidden] and [experts, hidden, size]"
        )
    count, hidden, size = down
    projection = _PROJECTIONS.get(name, name)
    kind, whole, shape = "gate_up_proj", gate_up, (size, hidden)
    if projection == "down_proj":
        kind, whole, shape = "down_proj", down, (hidden, size)
    if expert >= count or global_shape_of(part) not in (None, shape):
        raise InvalidArgument(
            f"cannot read '{part.key}': '{prefix}' has {count} experts, whose {projection} has the "
            f"shape {shape}"
        )
    block = box_block(part.key, shape, (0, 0), (expert, size if projection == "up_proj" else 0, 0))
    return Saved(shape, [Piece(f"{prefix}.{kind}", whole, block)])


def _spellings(key: str) -> list[str]:
    return [key, *(key.replace(a, b) for a, b in itertools.permutations(_LAYER_NAMES) if a in key)]


def match_experts(parts: list[Part], published: PublishedShapes) -> list[Part]:
    """Changes only those destinations whose own key is not published."""
    if all(bare_key(part.key) in published for part in parts):
        return parts
    layers = _separate_layers(published)
    conversion: Conversion = {}
    matched = []
    for part in parts:
        spellings = _spellings(bare_key(part.key))
        if found := next((key for key in spellings if key in published), None):
            matched.append(part if found == spellings[0] else dataclasses.replace(part, key=found))
            continue
        saved = None
        for key in spellings if can_take_views(part.tensor) else ():
            weight, suffix = _split_suffix(key)
            if (match := _STACKED.fullmatch(weight)) and (layer := layers.get((match[1], suffix))):
                saved = saved or _from_separate(part, match[1], match[2], layer)
            elif match := _SEPARATE.fullmatch(key):
                saved = saved or _from_stacked(part, match[1], int(match[2]), match[3], published)
        if saved is not None:  # Of a key's parts, the one that reaches furthest counts the experts.
            known = conversion.get(part.key, saved)
            conversion[part.key] = max(known, saved, key=lambda each: each.live_shape)
        matched.append(part)
    return convert(matched, conversion, writable=True)
