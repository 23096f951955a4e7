"""FSDP1 flattens many parameters into one. This finds each in a rank's shard, with no gather."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from shardwire._parts import ModelPart
from shardwire._slices import FlatSlice
from shardwire._tensors.modules import is_weight_buffer
from shardwire._tensors.signature import has_plain_state
from shardwire._tensors.views import InnerView
from shardwire._tensors.wrappers import inner_key

_Held = tuple[Any, FlatSlice, tuple[int, ...]]
"""A rank's elements of a parameter, which ones they are, and the parameter's shape."""


def _is_in_row_major_order(flat: Any) -> bool:
    """An extension stands for a parameter that tensor parallelism has cut already."""
    return all(flat._contiguities) and all(each is None for each in flat._param_extensions)


def is_flattened(parameter: Any) -> bool:
    """Whether it is a flat parameter, or one of those that lie in it."""
    return any(getattr(parameter, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened"))


def _held_of(handle: Any) -> Iterator[tuple[tuple[int, str], _Held]]:
    """By the id of the module that the parameter was taken from, and its name there."""
    flat = handle.flat_param
    shard = getattr(flat, "_local_shard", flat).detach()  # The first forward pass sets it.
    is_resting = flat.data_ptr() == shard.data_ptr() and not handle._skipped_use_sharded_views
    found = {}
    for index, (name, layer, _) in enumerate(flat._param_infos):
        place = flat._shard_param_infos[index]
        at, size = place.offset_in_shard or 0, place.numel_in_shard or 0
        # The optimizer steps the original parameters if there are any, and else the flat one.
        stepped = flat if flat._params is None else getattr(layer, name, flat._params[index])
        view = shard[at : at + size]
        if flat._params is not None and is_resting and stepped.numel() == size:
            view = stepped.detach().view(-1)  # It may have new memory, which FSDP takes in later.
        start = place.intra_param_start_idx or 0
        held = FlatSlice(start, start + size)
        found[id(layer), name] = InnerView(view, stepped), held, tuple(flat._shapes[index])
    yield from found.items()
    for tied in flat._shared_param_infos:
        yield (id(tied.module), tied.param_name), found[id(tied.prim_module), tied.prim_param_name]


def flat_parts(module: Any) -> list[ModelPart] | None:
    """None if the module has no FSDP1 in it, or only its `state_dict()` can tell its tensors."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return None
    layers = list(module.named_modules(remove_duplicate=False))
    units = {path: each for path, each in layers if isinstance(each, fsdp.FullyShardedDataParallel)}
    handles = [unit._handle for unit in units.values() if unit._handle is not None]
    if not handles or not all(_is_in_row_major_order(handle.flat_param) for handle in handles):
        return None
    if not all(has_plain_state(layer) for path, layer in layers if path not in units):
        return None

    by_layer: dict[int, dict[str, _Held]] = {}
    for handle in handles:
        for (layer_id, name), held in _held_of(handle):
            by_layer.setdefault(layer_id, {})[name] = held
    # Mixed precision casts the buffers themselves.
    buffer_types = {
        inner_key(f"{path}.{name}".lstrip(".")): dtype
        for path, unit in reversed(units.items())
        for name, dtype in unit._buffer_name_to_orig_dtype.items()
        if unit.mixed_precision.buffer_dtype is not None
    }

    parts, flat_ids = [], {id(handle.flat_param) for handle in handles}
    for path, layer in layers:
        prefix, flattened = inner_key(f"{path}." if path else ""), by_layer.get(id(layer), {})
        parts += [ModelPart(prefix + name, *held) for name, held in flattened.items()]
        for name, parameter in layer._parameters.items():
            if parameter is None or name in flattened or id(parameter) in flat_ids:
                continue
            if is_flattened(parameter):  # By a wrapper around the module that was given.
                return None
            parts.append(ModelPart(prefix + name, parameter.detach()))
        for name, buffer in layer._buffers.items():
            if buffer is not None and name not in layer._non_persistent_buffers_set:
                key = prefix + name
                saved = buffer.detach().to(buffer_types.get(key, buffer.dtype))
                is_weight = is_weight_buffer(key)
                parts.append(ModelPart(key, saved, snapshot=True, is_weight_buffer=is_weight))
    return parts
