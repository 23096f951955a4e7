"""Layouts that need to know nothing about the model."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from shardwire._errors import InvalidArgument
from shardwire._parts import Part, Parts, list_parts
from shardwire._slices import AnySlice, FlatSlice
from shardwire.layouts._ranges import Segment, chunk, joined, shape_of


def sharded(
    key: str, tensor: Any, *, dim: int, rank: int, world_size: int, size: int | None = None
) -> list[Part]:
    """The rank's chunk of `key` along `dim`. Give the whole `size` if the chunks are uneven."""
    if size is None:
        size = shape_of(key, tensor, dim)[dim] * world_size
    return joined(tensor, dim, [Segment(key, chunk(size, rank=rank, world_size=world_size), size)])


def fused_gate_up(
    keys: tuple[str, str],
    tensor: Any,
    *,
    rank: int = 0,
    world_size: int = 1,
    dim: int = 0,
    size: int | None = None,
) -> list[Part]:
    """The rank's chunk of the gate, then of the up projection. `size` is that of one of them.

    If both keys are the same, that key is itself the whole gate followed by the whole up.
    """
    gate, up = keys
    if size is None:
        size = shape_of(gate, tensor, dim)[dim] // 2 * world_size
    held = chunk(size, rank=rank, world_size=world_size)
    if gate != up:
        return joined(tensor, dim, [Segment(gate, held, size), Segment(up, held, size)])
    held_of_up = range(size + held.start, size + held.stop)
    return joined(tensor, dim, [Segment(gate, held, 2 * size), Segment(up, held_of_up, 2 * size)])


def padded_vocab(
    key: str, tensor: Any, *, vocab_size: int, rank: int = 0, world_size: int = 1
) -> list[Part]:
    """The rank's rows of a vocabulary that is padded at its end. The padding is left untouched."""
    rows = shape_of(key, tensor, 0)[0]
    held = chunk(vocab_size, rank=rank, world_size=world_size)
    # Unless the vocabulary was split with no padding at all, every rank has this many rows.
    if rows != len(held):
        if rows * world_size < vocab_size:
            raise InvalidArgument(
                f"{world_size} ranks with {rows} rows each cannot hold {vocab_size} rows of '{key}'"
            )
        held = range(min(rank * rows, vocab_size), min((rank + 1) * rows, vocab_size))
    return joined(tensor[: len(held)], 0, [Segment(key, held, vocab_size)])


def transposed(
    key: str,
    tensor: Any,
    *,
    slice: AnySlice | None = None,
    global_shape: Sequence[int] | None = None,
) -> list[Part]:
    """A tensor that holds `key`, or a slice of it, with the last two dims swapped.

    `slice` and `global_shape` are in the key's own order.
    """
    shape_of(key, tensor, -2)
    return [Part(key, tensor.swapaxes(-1, -2), slice, global_shape)]


def tied(parts: Parts, aliases: Mapping[str, str]) -> list[Part]:
    """The parts, and for each `alias: key` that key's parts again under the alias."""
    listed = list_parts(parts)
    again = []
    for alias, key in aliases.items():
        originals = [part for part in listed if part.key == key]
        if not originals:
            raise InvalidArgument(f"cannot tie '{alias}' to '{key}', which is not among the parts")
        again += [dataclasses.replace(part, key=alias) for part in originals]
    return listed + again


def flat_buffer(
    shapes: Mapping[str, Sequence[int]],
    tensor: Any,
    *,
    start: int = 0,
    offsets: Mapping[str, int] | None = None,
) -> list[Part]:
    """A 1-D tensor that holds elements from `start` on, of a buffer of flattened keys.

    The keys lie end to end in the order of `shapes`, except where `offsets` says where one begins.
    Elements that belong to no key are padding.
    """
    if len(shape_of(next(iter(shapes), ""), tensor, 0)) != 1:
        raise InvalidArgument(f"a flat buffer has one dim, not shape {tuple(tensor.shape)}")
    parts, end = [], 0
    for key, shape in shapes.items():
        begin = (offsets or {}).get(key, end)
        end = begin + math.prod(shape)
        first, last = max(begin, start), min(end, start + len(tensor))
        if first < last:
            held = FlatSlice(first - begin, last - begin)
            parts.append(Part(key, tensor[first - start : last - start], held, tuple(shape)))
        elif begin == end:
            # An empty key lies in no rank's range, yet someone must publish it.
            parts.append(Part(key, tensor[:0], FlatSlice(0, 0), tuple(shape)))
    return parts
