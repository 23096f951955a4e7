"""Says which elements of a live tensor are which elements of a checkpoint's tensor."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from shardwire._arguments import Shape
from shardwire._errors import Unsupported

LIVE, SAVED = 0, 1
"""The two sides of a Block, which index its pairs."""


class Axis(NamedTuple):
    """`size` positions, which lie `steps` apart along `dims` on the two sides."""

    size: int
    dims: tuple[int, int]
    steps: tuple[int, int]


class Block(NamedTuple):
    """The elements that are reached from `starts` by moving along any of the axes."""

    source: str | None
    """The live tensor's key. None stands for zeros, with which a checkpoint pads."""
    starts: tuple[Shape, Shape]
    axes: tuple[Axis, ...]

    def numel(self) -> int:
        return math.prod(axis.size for axis in self.axes)


def replaced(values: Shape, dim: int, value: int) -> Shape:
    return (*values[:dim], value, *values[dim + 1 :])


def box_block(source: str | None, shape: Shape, live: Shape, saved: Shape) -> Block:
    """A box at these offsets. Where one side has more dims, it has them in front."""
    live_dim, saved_dim = len(live) - len(shape), len(saved) - len(shape)
    axes = (Axis(n, (live_dim + d, saved_dim + d), (1, 1)) for d, n in enumerate(shape) if n != 1)
    return Block(source, (live, saved), tuple(axes))


def whole_block(source: str | None, shape: Shape) -> Block:
    return box_block(source, shape, (0,) * len(shape), (0,) * len(shape))


def _take(block: Block, axis: Axis, begin: int, end: int) -> Block:
    live, saved = block.starts
    size, dims, steps = end - begin, axis.dims, axis.steps
    starts = (
        replaced(live, dims[LIVE], live[dims[LIVE]] + begin * steps[LIVE]),
        replaced(saved, dims[SAVED], saved[dims[SAVED]] + begin * steps[SAVED]),
    )
    others = tuple(each for each in block.axes if each is not axis)
    return Block(block.source, starts, others if size == 1 else (*others, Axis(size, dims, steps)))


def clip(block: Block, side: int, dim: int, start: int, stop: int) -> list[Block]:
    """What lies within [start, stop) of `dim` on that side."""
    first = last = block.starts[side][dim]
    outer = None
    for axis in block.axes:
        if axis.dims[side] == dim:
            last += (axis.size - 1) * axis.steps[side]
            if outer is None or axis.steps[side] > outer.steps[side]:
                outer = axis
    if start <= first and last < stop:
        return [block]
    if outer is None or last < start or stop <= first:
        return []
    step, size = outer.steps[side], outer.size
    reach = last - first - (size - 1) * step  # Of the other axes along this dim.

    def positions(low: int, high: int) -> range:
        return range(max(0, -((first - low) // step)), min(size, (high - 1 - first) // step + 1))

    inside, touched = positions(start, stop - reach), positions(start - reach, stop)
    blocks = [_take(block, outer, inside.start, inside.stop)] if inside else []
    edges = [range(touched.start, inside.start), range(inside.stop, touched.stop)]
    for position in itertools.chain(*edges) if inside else touched:
        blocks += clip(_take(block, outer, position, position + 1), side, dim, start, stop)
    return blocks


def shifted(block: Block, dim: int, by: int) -> Block:
    live, saved = block.starts
    return Block(block.source, (live, replaced(saved, dim, saved[dim] + by)), block.axes)


def permuted(block: Block, order: Sequence[int]) -> Block:
    """`order` may leave out dims of size 1."""
    live, saved = block.starts
    axes = (Axis(n, (dims[LIVE], order.index(dims[SAVED])), steps) for n, dims, steps in block.axes)
    return Block(block.source, (live, tuple(saved[dim] for dim in order)), tuple(axes))


def row_major_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def reshaped(block: Block, old: Shape, new: Shape) -> Block:
    """The block after the saved tensor is viewed in another shape."""
    old_strides, strides = row_major_strides(old), row_major_strides(new)
    flat = sum(at * stride for at, stride in zip(block.starts[SAVED], old_strides, strict=True))
    start = tuple(flat // stride % size for stride, size in zip(strides, new, strict=True))
    last, axes, fits = list(start), [], True
    for size, (live_dim, saved_dim), (live_step, step) in block.axes:
        step *= old_strides[saved_dim]
        while fits and size > 1:  # An axis that outgrows a dim goes on in the one before it.
            dim = next(dim for dim, stride in enumerate(strides) if stride <= step)
            count = min(size, -(-strides[dim] * new[dim] // step))
            last[dim] += (count - 1) * step // strides[dim]
            fits = step % strides[dim] == 0 and size % count == 0 and last[dim] < new[dim]
            axes.append(Axis(count, (live_dim, dim), (live_step, step // strides[dim])))
            size, live_step, step = size // count, live_step * count, step * count
    if not fits:
        raise Unsupported(f"a reshape from {old} to {new} cuts across the pieces of a tensor")
    return Block(block.source, (block.starts[LIVE], start), tuple(axes))


def _live_indices(block: Block) -> list[int]:
    """For each dim, a bit for every index. The block has all their combinations."""
    masks = [1 << start for start in block.starts[LIVE]]
    for size, dims, steps in block.axes:
        masks[dims[LIVE]] *= ((1 << size * steps[LIVE]) - 1) // ((1 << steps[LIVE]) - 1)
    return masks


@functools.lru_cache(maxsize=64)  # Layers are alike.
def _tile(blocks: tuple[Block, ...], shape: Shape) -> bool:
    pairs = itertools.combinations(map(_live_indices, blocks), 2)
    overlap = any(all(map(operator.and_, one, other)) for one, other in pairs)
    return not overlap and sum(block.numel() for block in blocks) == math.prod(shape)


def has_each_element_once(blocks: Iterable[Block], live_shape: Shape) -> bool:
    return _tile(tuple(Block("", b.starts, b.axes) for b in blocks if b.source), live_shape)


def saved_boxes(block: Block) -> Iterator[Block]:
    """Cuts it into blocks that are boxes of the saved tensor, as interleaved rows are not."""
    for axis in block.axes:
        if axis.steps[SAVED] != 1:
            for position in range(axis.size):
                yield from saved_boxes(_take(block, axis, position, position + 1))
            return
    yield block
