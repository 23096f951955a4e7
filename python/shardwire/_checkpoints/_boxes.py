"""Cuts what a rank holds of a tensor into boxes, whatever kind of slice that is."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardwire._arguments import Shape, integers
from shardwire._checkpoints._blocks import row_major_strides
from shardwire._errors import InvalidArgument
from shardwire._parts import Part
from shardwire._slices import AnySlice, FlatSlice, MeshSlice, Slice, local_shape
from shardwire._tensors.unwrapping import Shard, own_layout, plain_tensor
from shardwire._tensors.views import is_torch, strided_view, strides_of


class Box(NamedTuple):
    tensor: Any
    """A plain view of the rank's memory."""
    offsets: Shape


class _Cut(NamedTuple):
    parts: int
    coordinate: int
    split_factor: int


def global_shape_of(part: Part) -> Shape | None:
    """None for a destination that has a slice, and leaves the shape to the source."""
    if (own := own_layout(part.tensor, writable=False)) is not None:
        return own.shape
    if part.global_shape is not None:
        return integers(part.global_shape, "global_shape")
    return tuple(part.tensor.shape) if part.slice is None else None


def _in_order_made(cuts: list[_Cut]) -> list[_Cut] | None:
    """FSDP's split factor says how many ways tensor parallelism had cut the dim before."""
    ordered: list[_Cut] = []
    for cut in reversed(cuts):
        ways = [math.prod(each.parts for each in ordered[:n]) for n in range(len(ordered) + 1)]
        if cut.split_factor not in ways:
            return None
        ordered.insert(ways.index(cut.split_factor), cut._replace(split_factor=1))
    return ordered


def _chunk(indices: list[int], parts: int, index: int) -> list[int]:
    size = -(-len(indices) // parts)
    return indices[index * size : (index + 1) * size]


@functools.lru_cache(maxsize=256)
def _mesh_runs(held: MeshSlice, dim: int, shape: Shape) -> list[tuple[int, int, int]]:
    """The local start, global start and length of each run of indices that the rank has."""
    cuts = []
    for parts, placement, at in zip(held.mesh, held.placements, held.coordinate, strict=True):
        numbers = [int(number) for number in re.findall(r"-?\d+", placement)]
        if numbers and numbers[0] % len(shape) == dim:
            cuts.append(_Cut(parts, at, numbers[1] if numbers[1:] else 1))
    indices = list(range(shape[dim]))
    for parts, at, factor in _in_order_made(cuts) or cuts:
        groups = [_chunk(indices, factor, group) for group in range(factor)]
        indices = [index for group in groups for index in _chunk(group, parts, at)]
    runs = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    return [(*next(run), 1 + sum(1 for _ in run)) for _, run in runs]


def _flat_boxes(start: int, stop: int, shape: Shape) -> Iterator[tuple[int, Shape, Shape]]:
    """The flat start, offsets and shape of each: the rest of a row, whole rows, and so on."""
    strides = row_major_strides(shape)
    while start < stop:
        offsets = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(
            d for d, step in enumerate(strides) if start % step == 0 and start + step <= stop
        )
        count = min(shape[dim] - offsets[dim], (stop - start) // strides[dim])
        yield start, offsets, (*(1,) * dim, count, *shape[dim + 1 :])
        start += count * strides[dim]


def _boxes_of_shard(tensor: Any, held: AnySlice | None, shape: Shape) -> Iterator[Box]:
    if (expected := local_shape(held, shape)) != tuple(tensor.shape):
        raise InvalidArgument(
            f"the tensor has shape {tuple(tensor.shape)}, but its slice of {shape} has {expected}"
        )
    if 0 in expected:
        return
    if isinstance(held, MeshSlice) and shape:
        strides = strides_of(tensor)
        for runs in itertools.product(*(_mesh_runs(held, d, shape) for d in range(len(shape)))):
            local, offsets, sizes = zip(*runs, strict=True)
            first = sum(at * stride for at, stride in zip(local, strides, strict=True))
            yield Box(strided_view(tensor, sizes, strides, first), offsets)
    elif isinstance(held, FlatSlice) and shape:
        (step,) = strides_of(tensor)
        strides = tuple(stride * step for stride in row_major_strides(shape))
        for start, offsets, sizes in _flat_boxes(held.start, held.stop, shape):
            yield Box(strided_view(tensor, sizes, strides, (start - held.start) * step), offsets)
    elif isinstance(held, FlatSlice):
        yield Box(strided_view(tensor, (), (), 0), ())
    else:
        yield Box(tensor, held.offsets if isinstance(held, Slice) else (0,) * len(shape))


def boxes_of(part: Part, shape: Shape, *, writable: bool) -> list[Box]:
    """`shape` is that of the whole tensor."""
    own = own_layout(part.tensor, writable=writable)
    boxes: list[Box] = []
    for tensor, held in [Shard(part.tensor, part.slice)] if own is None else own.shards:
        plain = plain_tensor(tensor)
        boxes += _boxes_of_shard(plain.detach() if is_torch(plain) else plain, held, shape)
    return boxes
