"""Index arithmetic on strided views: which box a copy reads, and whether two views overlap."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from shardwire._arguments import Shape
from shardwire._slices import Slice


class Strided(NamedTuple):
    """A view of some memory, in elements."""

    shape: Shape
    strides: Shape
    offset: int


class Axis(NamedTuple):
    """One loop of a copy."""

    size: int
    source_stride: int
    target_stride: int


class Copy(NamedTuple):
    """Nested loops that read from `offset` on."""

    axes: list[Axis]
    offset: int


def dense(shape: Shape) -> Strided:
    return Strided(shape, tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))), 0)


def copy_between(source: Strided, target_strides: Shape) -> Copy:
    axes = map(Axis, source.shape, source.strides, target_strides)
    return Copy([axis for axis in axes if axis.size > 1], source.offset)


def _by_dim(copy: Copy, layout: Strided) -> tuple[list[int], list[list[Axis]]] | None:
    """For each dim of a dense source, the first index that is read and the loops that step it.

    Those loops' source strides count indices of the dim. None if a loop runs across dims unevenly.
    """
    dims = [dim for dim, size in enumerate(layout.shape) if size > 1]
    dims.sort(key=layout.strides.__getitem__, reverse=True)
    starts, rest = [0] * len(layout.shape), copy.offset
    for dim in dims:
        starts[dim], rest = divmod(rest, layout.strides[dim])
    loops: list[list[Axis]] = [[] for _ in layout.shape]
    pending = list(copy.axes)
    while pending:
        size, stride, target_stride = pending.pop()
        stepped = next((dim for dim in dims if layout.strides[dim] <= stride), None)
        if stepped is None or stride % layout.strides[stepped]:
            return None
        step, extent = stride // layout.strides[stepped], layout.shape[stepped]
        if (size - 1) * step >= extent:  # It wraps into the next dim, as in a flattened matrix.
            inner = extent // step
            if inner < 2 or extent % step or size % inner:
                return None
            pending.append(Axis(size // inner, stride * inner, target_stride * inner))
            size = inner
        loops[stepped].append(Axis(size, step, target_stride))
    # If no index ever carries into another dim, the loops are exactly the ones that were given.
    for start, axes, extent in zip(starts, loops, layout.shape, strict=True):
        if start + sum((axis.size - 1) * axis.source_stride for axis in axes) >= extent:
            return None
    return None if rest else (starts, loops)


def from_original(copy: Copy, layout: Strided, original: Strided) -> Copy | None:
    """The same copy, reading the view `original` in place of its clone, which has `layout`."""
    if (found := _by_dim(copy, layout)) is None:
        return None
    axes, offset = [], original.offset
    for start, loops, stride in zip(*found, original.strides, strict=True):
        offset += start * stride
        axes += [Axis(size, step * stride, target) for size, step, target in loops]
    return Copy(axes, offset)


def boxes_of(copy: Copy, shape: Shape, most: int) -> list[tuple[Slice, Strided]] | None:
    """The boxes that the copy reads of a tensor of `shape`, unless it takes more than `most`.

    With each comes its view of the target, in the box's order. That may have dims split.
    """
    if (found := _by_dim(copy, dense(shape))) is None:
        return None
    starts, loops = found
    extents, split, skipping = [], [], []
    for dim, axes in enumerate(loops):
        extent = 1
        pieces: list[tuple[int, int]] = []
        for size, step, stride in sorted(axes, key=lambda axis: axis.source_stride):
            if step != extent:  # As over the query heads of a key that has them among others.
                skipping.append((dim, Axis(size, step, stride)))
                continue
            extent *= size
            if pieces and pieces[-1][0] * pieces[-1][1] == stride:
                pieces[-1] = (pieces[-1][0] * size, pieces[-1][1])
            else:
                pieces.append((size, stride))
        extents.append(extent)
        split += pieces[::-1] or [(1, 1)]
    if math.prod(axis.size for _, axis in skipping) > most:
        return None
    sizes, strides = tuple(size for size, _ in split), tuple(stride for _, stride in split)
    boxes = []
    for indices in itertools.product(*(range(axis.size) for _, axis in skipping)):
        offsets, target_offset = list(starts), 0
        for index, (dim, axis) in zip(indices, skipping, strict=True):
            offsets[dim] += index * axis.source_stride
            target_offset += index * axis.target_stride
        boxes.append((Slice(offsets, extents), Strided(sizes, strides, target_offset)))
    return boxes


class Region(NamedTuple):
    """The bytes of a view. They lie in [start, stop) of the address space `space`."""

    space: Hashable
    start: int
    stop: int
    loops: tuple[tuple[int, int], ...]
    """The stride and size of each, smallest stride first. One of them walks an element's bytes."""

    def overlaps_itself(self) -> bool:
        """Errs towards True."""
        reach = 0
        for stride, size in self.loops:
            if stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def overlaps(self, other: "Region") -> bool:
        """Errs towards True."""
        if self.space != other.space or self.stop <= other.start or other.stop <= self.start:
            return False
        # Views that interleave, such as ranges of columns, take different parts of some period.
        for period in {stride for stride, _ in self.loops + other.loops if stride > 1}:
            gap = (other.start - self.start) % period
            if self._reach(period) < gap and gap + other._reach(period) < period:
                return False
        return True

    def _reach(self, period: int) -> int:
        return sum((size - 1) * (stride % period) for stride, size in self.loops)


def region_of(space: Hashable, base: int, view: Strided, element_size: int) -> Region:
    start = base + view.offset * element_size
    if 0 in view.shape:
        return Region(space, start, start, ())
    pairs = [(1, element_size)]
    pairs += zip([stride * element_size for stride in view.strides], view.shape, strict=True)
    loops = tuple(sorted(pair for pair in pairs if pair[1] > 1))
    return Region(space, start, start + 1 + sum((size - 1) * step for step, size in loops), loops)


_Item = TypeVar("_Item")


def overlapping(items: Sequence[tuple[Region, _Item]]) -> Iterator[tuple[_Item, _Item]]:
    """Each pair of items whose regions may overlap."""
    open_by_space: dict[Hashable, list[tuple[Region, _Item]]] = {}
    for region, item in sorted(items, key=lambda pair: pair[0].start):
        still = [
            pair for pair in open_by_space.get(region.space, ()) if pair[0].stop > region.start
        ]
        yield from ((other, item) for earlier, other in still if earlier.overlaps(region))
        open_by_space[region.space] = [*still, (region, item)]
