"""The scales of weights in block FP8."""

from collections.abc import Sequence
from typing import Any

from shardwire._arguments import Shape, integers
from shardwire._errors import InvalidArgument
from shardwire._parts import Part, Parts, list_parts
from shardwire._slices import Slice
from shardwire.layouts._ranges import shape_of

SUFFIX = "_scale_inv"
DEFAULT_BLOCK = (128, 128)


def _blocks_of(part: Part, block: Shape) -> tuple[Slice, Shape]:
    """The scales that go with a part, and the shape of all the key's."""
    shape = shape_of(part.key, part.tensor, -2)
    box = Slice([0] * len(shape), shape) if part.slice is None else part.slice
    if not isinstance(box, Slice):
        raise InvalidArgument(f"'{part.key}' must be a box to have scales beside it, not {box}")
    offsets, sizes, whole = list(box.offsets), list(shape), list(part.global_shape or shape)
    for dim, step in zip((-2, -1), block, strict=True):
        start, stop = offsets[dim], offsets[dim] + sizes[dim]
        if any(edge % step and edge != whole[dim] for edge in (start, stop)):
            raise InvalidArgument(
                f"this rank has {'rows' if dim == -2 else 'columns'} {start}:{stop} of "
                f"'{part.key}', which cuts a block of {step}; use fewer ranks or smaller blocks"
            )
        offsets[dim], whole[dim] = -(-start // step), -(-whole[dim] // step)
        sizes[dim] = -(-stop // step) - offsets[dim]
    return Slice(offsets, sizes), tuple(whole)


def block_scales(
    weights: Parts, scales: Any, *, dim: int = 0, block: Sequence[int] = DEFAULT_BLOCK
) -> list[Part]:
    """The Parts of `scales`, which has a scale for each block of a tensor that holds `weights`.

    `weights` is what another helper made of that tensor, by cutting its dim `dim`. Each KEY of
    those gives a KEY_scale_inv.
    """
    steps = integers(block, "block")
    if len(steps) != 2 or min(steps) < 1:
        raise InvalidArgument(f"block must be (rows, columns), not {steps}")
    listed = list_parts(weights)
    if not listed:
        raise InvalidArgument("block_scales needs the Parts of a weight")
    name = listed[0].key + SUFFIX
    shape = shape_of(name, scales, dim)
    placed = [_blocks_of(part, steps) for part in listed]
    needed = list(placed[0][0].shape)
    if len(needed) == len(shape):
        needed[dim] = sum(box.shape[dim] for box, _ in placed)
    if tuple(needed) != shape:
        raise InvalidArgument(
            f"in blocks of {steps}, this rank's part of '{name}' has shape {tuple(needed)}, "
            f"but the tensor has shape {shape}"
        )
    parts, start = [], 0
    for part, (box, whole) in zip(listed, placed, strict=True):
        stop = start + box.shape[dim]
        view = scales[(slice(None),) * (dim % len(shape)) + (slice(start, stop),)]
        parts.append(Part(part.key + SUFFIX, view, box, whole))
        start = stop
    return parts
