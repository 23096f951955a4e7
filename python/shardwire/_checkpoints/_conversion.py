"""Turns Parts under their live names into views under other names, without a copy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from shardwire._arguments import Shape
from shardwire._checkpoints._blocks import LIVE, SAVED, Block, clip, saved_boxes, whole_block
from shardwire._checkpoints._boxes import Box, boxes_of
from shardwire._errors import InvalidArgument
from shardwire._parts import Part, native_parts
from shardwire._slices import Slice
from shardwire._tensors.unwrapping import plain_tensor
from shardwire._tensors.views import InnerView, strided_view, strides_of


class Piece(NamedTuple):
    """Where some of a live tensor lies in the checkpoint."""

    key: str
    shape: Shape
    """Of the checkpoint's whole tensor."""
    block: Block


class Saved(NamedTuple):
    """All that the checkpoint has of one live tensor, with any zeros that pad it."""

    live_shape: Shape
    pieces: list[Piece]

    def new_name(self) -> str | None:
        """Its key in the checkpoint, if no more than that changes."""
        key, shape, block = self.pieces[0]
        is_whole = len(self.pieces) == 1 and block == whole_block(block.source, shape)
        return key if is_whole and shape == self.live_shape else None


Conversion = dict[str, Saved]
"""By live key."""


def renamed(live_key: str, key: str, shape: Shape) -> Saved:
    return Saved(shape, [Piece(key, shape, whole_block(live_key, shape))])


def _sizes(block: Block) -> list[int]:
    sizes = [1] * len(block.starts[SAVED])
    for axis in block.axes:
        sizes[axis.dims[SAVED]] = axis.size
    return sizes


def _views_in(box: Box, live_shape: Shape, pieces: list[Piece]) -> Iterator[tuple[Piece, Any]]:
    strides = strides_of(box.tensor)
    bounds = [
        (dim, start, start + size)
        for dim, (start, size) in enumerate(zip(box.offsets, box.tensor.shape, strict=True))
        if size != live_shape[dim]
    ]
    origin = sum(at * stride for at, stride in zip(box.offsets, strides, strict=True))
    for key, shape, whole in pieces:
        blocks = [] if whole.source is None else [whole]
        for bound in bounds:
            blocks = [inside for block in blocks for inside in clip(block, LIVE, *bound)]
        for block in (each for clipped in blocks for each in saved_boxes(clipped)):
            steps = [1] * len(shape)
            for axis in block.axes:
                steps[axis.dims[SAVED]] = axis.steps[LIVE] * strides[axis.dims[LIVE]]
            first = sum(at * stride for at, stride in zip(block.starts[LIVE], strides, strict=True))
            view = strided_view(box.tensor, _sizes(block), steps, first - origin)
            yield Piece(key, shape, block), view


def _cut(part: Part, saved: Saved, writable: bool) -> Iterator[Part]:
    try:
        boxes = boxes_of(part, saved.live_shape, writable=writable)
    except InvalidArgument as error:
        verb = "read" if writable else "publish"
        raise InvalidArgument(f"cannot {verb} '{part.key}': {error}") from None
    views = [each for box in boxes for each in _views_in(box, *saved)]
    if plain_tensor(part.tensor) is not part.tensor:
        views = [(piece, InnerView(view, part.tensor)) for piece, view in views]
    for piece in saved.pieces if boxes and not writable else ():
        if piece.block.source is None:
            for block in saved_boxes(piece.block):
                views.append(
                    (piece._replace(block=block), boxes[0].tensor.new_zeros(_sizes(block)))
                )
    for (key, shape, block), view in views:
        held = Slice(block.starts[SAVED], _sizes(block))
        yield dataclasses.replace(part, key=key, tensor=view, slice=held, global_shape=shape)


def convert(parts: Iterable[Part], conversion: Conversion, *, writable: bool) -> list[Part]:
    """A part whose key the conversion lacks stays as it is."""
    converted, to_cut = [], []
    for part in parts:
        saved = conversion.get(part.key)
        key = part.key if saved is None else saved.new_name()
        if key is None:
            to_cut.append(part)
        else:
            converted.append(part if key == part.key else dataclasses.replace(part, key=key))
    if to_cut:
        native_parts(
            to_cut, writable=writable
        )  # Refuses what has no plain memory to take views of.
    return converted + [each for p in to_cut for each in _cut(p, conversion[p.key], writable)]
